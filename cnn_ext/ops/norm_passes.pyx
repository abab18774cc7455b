# The passes of a normalisation that read its table (see norm.pyx): y, the sums for dx, and dx.

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.ops.activations cimport HARDSWISH, HARDTANH, RELU, SILU, activate, differentiate
from cnn_ext.ops.norm cimport Channels, channels_of, less_means, normalised, xhat
from cnn_ext.vectors.bfloat16 cimport load_pairs, store_pairs
from cnn_ext.vectors.simd cimport (
    LANES, at, claim, fetch, load, real, splat, store, unshared, vec, vector_start, vectors_in,
    whole_vectors,
)
from cnn_ext.vectors.sums cimport PixelOp, next_run

cdef enum:
    FORWARD, KEEP, SUMS, BACKWARD

cdef enum:
    FAR_REALS = 1 << 20  # a batch this large has left the cache when the next stage reads it
    FETCHED_AHEAD = 512

cdef struct Run:
    const real* x
    real* dy
    real* last  # y, dx, or the dy to be kept
    vec p, q
    bint from_batch, from_sample, halved_x, halved_dy


cdef inline vec load_kept(const real* values, Index i, bint halved) noexcept nogil:
    return load_pairs(values + (i >> 1)) if halved else load(values + i)


cdef class NormPass(PixelOp):
    """An `activation` may follow, as in activations.pxd. The backward passes find its slope from x.

    Unless `from_batch`, the statistics are constants, not x's own. The last of `tensors` is whole,
    and gives the sizes. One before it with a smaller pitch is halved. A group norm's `table` is a
    further tensor, with one for each sample.
    """

    cdef const real[:, ::1] table
    cdef Tensor kept_x, kept_dy, last, tables
    cdef int activation
    cdef real p, q
    cdef bint from_batch

    def __init__(self, tuple tensors, table, bint from_batch=False, int activation=-1, real p=0,
                 real q=0):
        self.kept_x, self.kept_dy, self.last = tensors[0], tensors[1], tensors[len(tensors) - 1]
        super().__init__((self.last,), len(set(tensors)) + 6 * (activation == SILU))
        self.tensors, self.from_batch = tensors, from_batch
        if isinstance(table, Tensor):
            self.tables, self.tensors = table, (*tensors, table)
        else:
            self.table = table
        self.activation, self.p, self.q = activation, p, q


cdef class NormForward(NormPass):
    """tensors: x, y"""

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        with_activation(self, job, offset, pixels, FORWARD)


cdef class NormGradientSums(NormPass):
    """Partial sums of dy and of dy * xhat.

    tensors: x, dy as it is kept, dy. A dy that is kept apart is the one behind the activation.
    """

    def __init__(self, tuple tensors, *arguments):
        super().__init__(tensors, *arguments)
        self.sums = Tensor(0, self.x.channels, 2, 1, whole_vectors(self.x.pitch))

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        if self.kept_dy is self.last:
            with_activation(self, job, offset, pixels, SUMS)
        else:  # in one loop, each vector's chain of steps would be too long to overlap the next
            with_activation(self, job, offset, pixels, KEEP)
            visit_pixels(self, job, offset, pixels, SUMS, -1)


cdef class NormBackward(NormPass):
    """tensors: x, dy, dx"""

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        with_activation(self, job, offset, pixels, BACKWARD)


cdef inline void with_activation(NormPass op, const Job* job, Index offset, Index pixels,
                                 int kind) noexcept nogil:
    if op.activation == RELU:
        visit_pixels(op, job, offset, pixels, kind, RELU)
    elif op.activation == HARDTANH:
        visit_pixels(op, job, offset, pixels, kind, HARDTANH)
    elif op.activation == SILU:
        visit_pixels(op, job, offset, pixels, kind, SILU)
    elif op.activation == HARDSWISH:
        visit_pixels(op, job, offset, pixels, kind, HARDSWISH)
    else:
        visit_pixels(op, job, offset, pixels, kind, -1)


cdef inline void visit_pixels(NormPass op, const Job* job, Index offset, Index pixels, int kind,
                              int function) noexcept nogil:
    """Asking in the loop what is halved would take twice as long."""
    if op.kept_x.pitch == op.last.pitch:
        visit_run(op, job, offset, pixels, kind, function, False, False)
    elif kind == FORWARD or op.kept_dy.pitch == op.last.pitch:
        visit_run(op, job, offset, pixels, kind, function, True, False)
    else:
        visit_run(op, job, offset, pixels, kind, function, True, True)


cdef inline void visit_run(NormPass op, const Job* job, Index offset, Index pixels, int kind,
                           int function, bint halved_x, bint halved_dy) noexcept nogil:
    """Main memory is quickest in order. Else a vector of channels keeps its columns at hand."""
    cdef Run run = Run(at(op.kept_x, job) + (offset >> halved_x),
                       at(op.kept_dy, job) + (offset >> halved_dy), at(op.last, job) + offset,
                       splat(op.p), splat(op.q), op.from_batch, op.bands > 0, halved_x, halved_dy)
    cdef const real* table
    cdef real* sums = op.sums_for(job, offset) if kind == SUMS else NULL
    cdef Index pitch = op.last.pitch, columns = whole_vectors(pitch), v, start, ahead, i
    cdef Channels c
    cdef vec gradient, dbeta, dgamma
    cdef bint far = op.last.size * op.last.count > FAR_REALS and pitch == columns
    if op.bands:
        table = at(op.tables, job) + offset // op.last.size * op.tables.size
    else:
        table = &op.table[0, 0]
    if kind == KEEP or (kind != SUMS and far):
        for i in range(0, pixels, 2):  # two pixels share the loads from the table
            for v in range(pitch // LANES):
                c, start = channels_of(table + v * LANES, columns), i * pitch + v * LANES
                ahead = start + v * LANES + max(2 * pitch, <Index>FETCHED_AHEAD)
                visit_vector(&run, c, start, ahead, kind, function)
                if i + 1 < pixels:
                    visit_vector(&run, c, start + pitch, ahead + LANES, kind, function)
        return
    for v in range(vectors_in(pitch)):
        start = vector_start(v, pitch)
        c = channels_of(table + start, columns)
        dbeta, dgamma = splat(0), splat(0)
        for i in range(pixels):
            gradient = visit_vector(&run, c, i * pitch + start, next_run(pitch, pixels, v, i), kind,
                                    function)
            if kind == SUMS:
                dbeta = dbeta + gradient
                dgamma = dgamma + gradient * xhat(c, load_kept(run.x, i * pitch + start, halved_x))
            else:
                claim(run.last + next_run(pitch, pixels, v, i))
        if kind == SUMS:
            store(sums + start, load(sums + start) + unshared(v, pitch, dbeta))
            store(sums + columns + start, load(sums + columns + start) + unshared(v, pitch, dgamma))


cdef inline vec visit_vector(const Run* run, Channels c, Index here, Index ahead, int kind,
                             int function) noexcept nogil:
    """Stores y or dx. For the sums, it returns the gradient behind the activation."""
    cdef vec x = load_kept(run.x, here, run.halved_x), y = normalised(c, x), dy
    fetch(run.x + (ahead >> run.halved_x))
    if kind == FORWARD:
        store(run.last + here, y if function < 0 else activate(function, y, run.p, run.q))
        return y
    fetch(run.dy + (ahead >> run.halved_dy))
    dy = load(run.last + here) if kind == KEEP else load_kept(run.dy, here, run.halved_dy)
    if function >= 0:
        dy = differentiate(function, y, dy, run.p, run.q)
    if kind == BACKWARD and run.from_sample:
        store(run.last + here, less_means(c, x, dy * c.scale))
    elif kind == BACKWARD:
        store(run.last + here, (less_means(c, x, dy) if run.from_batch else dy) * c.scale)
    elif kind == KEEP and run.halved_dy:
        store_pairs(run.dy + (here >> 1), dy)
    elif kind == KEEP:
        store(run.dy + here, dy)
    return dy


cdef class Standardize(Op):
    """y = (x - mean) * scale, on a tensor with any pitch. The table's rows repeat a pixel's."""

    cdef Tensor x, y
    cdef const real[::1] mean, scale

    def __init__(self, Tensor x, Tensor y, const real[::1] mean, const real[::1] scale):
        self.x, self.y, self.tensors, self.mean, self.scale = x, y, (x, y), mean, scale
        self.cost, self.max_parts = 2.0 * x.count * x.size / LANES, x.height

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(job.count * self.x.height * self.x.width, job.part, job.parts)
        cdef const real* x = at(self.x, job)
        cdef real* y = at(self.y, job)
        cdef const real* mean = &self.mean[0]
        cdef const real* scale = &self.scale[0]
        cdef Index start = mine.start * self.x.pitch, stop = mine.stop * self.x.pitch, i
        while start < stop:
            for i in range(min(self.mean.shape[0], stop - start)):  # the compiler vectorises it
                y[start + i] = (x[start + i] - mean[i]) * scale[i]
            start += self.mean.shape[0]
