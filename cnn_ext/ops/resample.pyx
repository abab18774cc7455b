# Each row of the target is a weighted sum of rows of the source, and likewise each column. That is
# linear interpolation and, with the weights transposed, the gradient of any resizing or padding.

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.vectors.simd cimport LANES, at, load, real, splat, store, vec, vfma


cdef class Blend:
    """A sparse matrix, by rows: output i has the terms from `starts[i]` to `starts[i + 1]`."""

    cdef const Index[::1] starts, inputs
    cdef const real[::1] weights

    def __init__(self, const Index[::1] starts, const Index[::1] inputs, const real[::1] weights):
        self.starts, self.inputs, self.weights = starts, inputs, weights


cdef inline void add_terms(int count, bint fresh, const real* source, const Index* inputs,
                           const real* weights, real* target, Index length) noexcept nogil:
    cdef const real* rows[2]
    cdef vec factors[2]
    cdef vec total
    cdef Index v
    cdef int i
    for i in range(count):
        rows[i], factors[i] = source + inputs[i] * length, splat(weights[i])
    for v in range(length // LANES):
        total = splat(0) if fresh else load(target + v * LANES)
        for i in range(count):
            total = vfma(load(rows[i] + v * LANES), factors[i], total)
        store(target + v * LANES, total)


cdef inline void blend(Blend matrix, Span outputs, const real* source, real* target,
                       Index length) noexcept nogil:
    """Inputs and outputs are `length` reals each. Terms are added two at a time."""
    cdef const Index* inputs = &matrix.inputs[0]
    cdef const real* weights = &matrix.weights[0]
    cdef Index output, term, stop
    for output in range(outputs.start, outputs.stop):
        term, stop = matrix.starts[output], matrix.starts[output + 1]
        if term == stop:
            add_terms(0, True, source, inputs, weights, target, length)
        elif (stop - term) % 2:
            add_terms(1, True, source, inputs + term, weights + term, target, length)
            term += 1
        else:
            add_terms(2, True, source, inputs + term, weights + term, target, length)
            term += 2
        while term < stop:
            add_terms(2, False, source, inputs + term, weights + term, target, length)
            term += 2
        target += length


cdef class Resample(Op):
    """Without `columns`, they stay as they are."""

    cdef Tensor source, target
    cdef Blend rows, columns

    def __init__(self, Tensor source, Tensor target, Blend rows, Blend columns or None):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.rows, self.columns, self.max_parts = rows, columns, target.height
        self.cost = 5.0 * target.count * (source.size + target.size) / LANES
        if columns is not None:
            self.scratch = Tensor(1, source.width * source.pitch)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.target.height, job.part, job.parts), one
        cdef Index pitch = self.source.pitch, line = self.target.width * pitch, n, row
        cdef const real* source
        cdef real* target
        for n in range(job.count):
            source = at(self.source, job) + n * self.source.size
            target = at(self.target, job) + n * self.target.size
            if self.columns is None:
                blend(self.rows, mine, source, target + mine.start * line, line)
                continue
            for row in range(mine.start, mine.stop):
                one.start, one.stop = row, row + 1
                blend(self.rows, one, source, at(self.scratch, job), self.scratch.size)
                blend(self.columns, share(self.target.width, 0, 1), at(self.scratch, job),
                      target + row * line, pitch)
