# Gradients that add up over the batch. Each job keeps its own partial sums, and these are added
# in a fixed order, so the result does not depend on the number of threads.

from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.simd cimport LANES, at, load, real, splat, store, sums_at, vec


cdef inline vec sum_strided(const real* source, Index count, Index step) noexcept nogil:
    cdef vec sums[4]
    cdef Index i, j
    for j in range(4):
        sums[j] = splat(0)
    for i in range(count // 4):
        for j in range(4):
            sums[j] = sums[j] + load(source + (4 * i + j) * step)
    for i in range(count - count % 4, count):
        sums[0] = sums[0] + load(source + i * step)
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef class PixelOp(Op):
    """Treats every pixel of `x` alike, in runs short enough to stay in the level-1 cache."""

    cdef Tensor x

    def __init__(self, tuple tensors, double cycles_per_vector):
        self.x, self.tensors = tensors[0], tensors
        self.cost = cycles_per_vector * self.x.count * self.x.size / LANES
        self.max_parts = self.x.height

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(job.count * self.x.height * self.x.width, job.part, job.parts)
        cdef Index pixel = mine.start, longest = max(2048 // self.x.pitch, 8)
        if job.fresh and self.sums is not None:
            self.begin(job, pixel * self.x.pitch)
        while pixel < mine.stop:
            self.visit(job, pixel * self.x.pitch, min(longest, mine.stop - pixel))
            pixel += longest

    cdef void begin(self, const Job* job, Index offset) noexcept nogil:
        memset(sums_at(self.sums, job), 0, self.sums.size * sizeof(real))

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        pass


cdef class BiasGradient(PixelOp):
    """Partial sums of dy, for each channel."""

    def __init__(self, Tensor dy):
        super().__init__((dy,), 1)
        self.sums = Tensor(0, dy.channels, pitch=dy.pitch)

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* dy = at(self.x, job) + offset
        cdef real* sums = sums_at(self.sums, job)
        cdef Index pitch = self.x.pitch, v
        for v in range(pitch // LANES):
            store(sums + v * LANES,
                  load(sums + v * LANES) + sum_strided(dy + v * LANES, pixels, pitch))


cdef class AddSums(Op):
    """Adds up partial sums of [row][group][channel] into a gradient, padding left out."""

    cdef Tensor partial
    cdef real[:, ::1] gradient

    def __init__(self, Tensor partial, real[:, ::1] gradient):
        self.partial, self.gradient, self.tensors = partial, gradient, (partial,)
        self.whole, self.max_parts, self.cost = True, partial.height, 4.0 * partial.size

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span rows = share(self.partial.height, job.part, job.parts)
        cdef Index pitch = self.partial.pitch, channels = self.partial.channels
        cdef Index line = self.partial.width * pitch, size = self.partial.size, row, i, v
        cdef real* total = <real*>self.partial.data
        cdef Index start = rows.start * line, stop = rows.stop * line, end
        while start < stop:  # the first set takes the total, a cache-sized run at a time
            end = min(start + 2048, stop)
            for i in range(1, self.partial.count):
                for v in range(start // LANES, end // LANES):
                    store(total + v * LANES,
                          load(total + v * LANES) + load(total + i * size + v * LANES))
            start = end
        for row in range(rows.start, rows.stop):
            move(grid(total + row * line, pitch, 1), grid(&self.gradient[row, 0], channels, 1),
                 self.partial.width, channels)
