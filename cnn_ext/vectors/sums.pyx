# Gradients that add up over the batch. Each job keeps its own partial sums, and these are added
# in a fixed order, so the result does not depend on the number of threads.

from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.vectors.copying cimport grid, move
from cnn_ext.vectors.simd cimport (
    LANES, at, load, real, store, sums_at, unshared, vec, vector_start, vectors_in, whole_vectors,
)


cdef class PixelOp(Op):
    """Treats every pixel of `x` alike, in runs short enough to stay in the level-1 cache."""

    def __init__(self, tuple tensors, double cycles_per_vector):
        self.x, self.tensors = tensors[0], tensors
        self.cost = cycles_per_vector * self.x.count * self.x.size / LANES
        self.max_parts, self.longest = self.x.height, max(2048 // self.x.pitch, 8)

    def in_bands(self, Index bands):
        """Keeps the samples apart, each in so many bands. Returns a tensor for the bands' sums."""
        self.bands = self.max_parts = bands
        if self.sums is not None:
            self.band_sums, self.sums = Tensor(self.x.count, self.sums.size, bands), None
            self.tensors += (self.band_sums,)
        return self.band_sums

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index pixels = self.x.height * self.x.width, i, unit
        cdef Span mine = share(job.count * (self.bands or pixels), job.part, job.parts)
        if not self.bands:
            self.visit_all(job, mine, job.fresh and self.sums is not None)
            return
        for i in range(mine.start, mine.stop):  # the same rows of each sample, as in a convolution
            unit = i % job.count * self.bands + i // job.count
            self.visit_all(job, share(job.count * pixels, unit, job.count * self.bands),
                           self.band_sums is not None)

    cdef void visit_all(self, const Job* job, Span pixels, bint fresh) noexcept nogil:
        if fresh:
            self.begin(job, pixels.start * self.x.pitch)
        while pixels.start < pixels.stop:
            self.visit(job, pixels.start * self.x.pitch,
                       min(self.longest, pixels.stop - pixels.start))
            pixels.start += self.longest

    cdef real* sums_for(self, const Job* job, Index offset) noexcept nogil:
        """Those that the pixel at `offset` goes into."""
        if not self.bands:
            return sums_at(self.sums, job)
        cdef Index unit = ((offset + self.x.pitch) * self.bands - 1) // self.x.size
        return at(self.band_sums, job) + unit * self.band_sums.pitch

    cdef void begin(self, const Job* job, Index offset) noexcept nogil:
        cdef Index size = self.band_sums.pitch if self.bands else self.sums.size
        memset(self.sums_for(job, offset), 0, size * sizeof(real))

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        pass


cdef class BiasGradient(PixelOp):
    """Partial sums of dy, for each channel. With a max-pool's `winners`, of dy that has one."""

    cdef Tensor winners

    def __init__(self, Tensor dy, Tensor winners=None):
        super().__init__((dy, winners or dy), 1)
        self.winners, self.sums = winners, Tensor(0, dy.channels, pitch=whole_vectors(dy.pitch))

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* dy = at(self.x, job) + offset
        cdef const real* winners = NULL if self.winners is None else at(self.winners, job) + offset
        cdef real* sums = sums_at(self.sums, job)
        cdef Index pitch = self.x.pitch, v, c
        cdef vec total
        for v in range(vectors_in(pitch)):
            c = vector_start(v, pitch)
            total = sum_strided(dy + c, pixels, pitch, winners + c if winners else NULL)
            store(sums + c, load(sums + c) + unshared(v, pitch, total))


cdef class AddSums(Op):
    """Adds up partial sums of [row][group][channel] into a gradient, padding left out."""

    def __init__(self, Tensor partial, real[:, ::1] gradient):
        self.partial, self.gradient, self.tensors = partial, gradient, (partial,)
        self.whole, self.max_parts, self.cost = True, partial.height, 4.0 * partial.size

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span rows = share(self.partial.height, job.part, job.parts)
        cdef Index row
        self.add_rows(rows)
        for row in range(rows.start, rows.stop):
            self.copy_row(row, row)

    cdef void copy_row(self, Index source, Index target) noexcept nogil:
        cdef Index pitch = self.partial.pitch, channels = self.partial.channels
        move(grid(<real*>self.partial.data + source * self.partial.width * pitch, pitch, 1),
             grid(&self.gradient[target, 0], channels, 1), self.partial.width, channels)

    cdef void add_rows(self, Span rows) noexcept nogil:
        """The first set takes the total, a cache-sized run at a time."""
        cdef Index line = self.partial.width * self.partial.pitch, size = self.partial.size, i, v
        cdef real* total = <real*>self.partial.data
        cdef Index start = rows.start * line, stop = rows.stop * line, end
        while start < stop:
            end = min(start + 2048, stop)
            for i in range(1, self.partial.count):
                for v in range(start // LANES, end // LANES):
                    store(total + v * LANES,
                          load(total + v * LANES) + load(total + i * size + v * LANES))
            start = end
