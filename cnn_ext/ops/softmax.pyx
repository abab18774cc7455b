# Softmax across the channels of each pixel or, with `logarithm`, its logarithm.

from cnn_ext.engine cimport Index, Job, Tensor
from cnn_ext.vectors.maths cimport exp_of_negative, log
from cnn_ext.vectors.simd cimport (
    LANES, at, load, only_first, real, splat, store, sum_lanes, vec, vectors_in,
)
from cnn_ext.vectors.sums cimport PixelOp

cdef enum:
    BATCHED = 16  # pixels whose sums are found before any is used, so that their work overlaps


cdef class SoftmaxForward(PixelOp):
    cdef Tensor y
    cdef bint logarithm

    def __init__(self, Tensor x, Tensor y, bint logarithm):
        super().__init__((x, y), 30)
        self.y, self.logarithm = y, logarithm

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef Index pitch = self.x.pitch, first, count, i, v, c
        cdef const real* x
        cdef real* y
        cdef real largest[BATCHED]
        cdef real totals[BATCHED]
        for first in range(0, pixels, 16):
            x = at(self.x, job) + offset + first * pitch
            y = at(self.y, job) + offset + first * pitch
            count = min(<Index>BATCHED, pixels - first)
            for i in range(BATCHED):
                totals[i] = 1
            for i in range(count):
                totals[i] = exponentials(x + i * pitch, y + i * pitch, self.x.channels, &largest[i])
            if self.logarithm:
                for v in range(vectors_in(count)):
                    store(totals + v * LANES, log(load(totals + v * LANES)))
            for i in range(count):
                for v in range(pitch // LANES):
                    c = i * pitch + v * LANES
                    if self.logarithm:
                        store(y + c, load(x + c) - splat(largest[i]) - splat(totals[i]))
                    else:
                        store(y + c, load(y + c) / splat(totals[i]))


cdef class SoftmaxBackward(PixelOp):
    """dx = y * (dy - sum(dy * y)) or, for the logarithm, dx = dy - exp(y) * sum(dy)"""

    cdef Tensor dy, dx
    cdef bint logarithm

    def __init__(self, Tensor y, Tensor dy, Tensor dx, bint logarithm):
        super().__init__((y, dy, dx), 20 if logarithm else 8)
        self.dy, self.dx, self.logarithm = dy, dx, logarithm

    cdef void visit(self, const Job* job, Index offset, Index pixels) noexcept nogil:
        cdef const real* y = at(self.x, job) + offset
        cdef const real* dy = at(self.dy, job) + offset
        cdef real* dx = at(self.dx, job) + offset
        cdef Index channels = self.x.channels, pitch = self.x.pitch, i, v, c
        cdef bint logarithm = self.logarithm
        cdef vec total
        for i in range(pixels):
            total = splat(0)
            for v in range(pitch // LANES):
                c = i * pitch + v * LANES
                total = total + only_first(
                    channels - v * LANES, load(dy + c) if logarithm else load(y + c) * load(dy + c))
            total = splat(sum_lanes(total))
            for v in range(pitch // LANES):
                c = i * pitch + v * LANES
                if logarithm:
                    store(dx + c, load(dy + c) - exp_of_negative(load(y + c)) * total)
                else:
                    store(dx + c, load(y + c) * (load(dy + c) - total))
