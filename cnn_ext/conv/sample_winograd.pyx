# Winograd's F(2×2, 3×3) (see transforms.pxd) with a sample in each lane (see samples.pyx). Its
# transforms then fill their lanes too, and so repay themselves from a few channels on.

from cnn_ext.conv.epilogue cimport Epilogue
from cnn_ext.conv.samples cimport SampleCorrelate, store_square
from cnn_ext.conv.tiling cimport plane_size
from cnn_ext.conv.transforms cimport restore_column, restore_rows, transform
from cnn_ext.engine cimport Index, Span, Tensor, ceil_div, share
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.product cimport panel_step
from cnn_ext.vectors.simd cimport LANES, load, opaque, real, splat, store, vec, vfma_into

cdef enum:
    SQUARES = 3  # in registers, or one fewer; more would push their patches out of the cache
    OUTPUTS = 4  # in registers
    PRODUCTS = OUTPUTS * SQUARES + 1  # vectors from one point's to the next's


cdef class SampleWinograd(SampleCorrelate):
    """The rows must be at least 3 wide. Patches are [point][in channel][square]."""

    cdef Index patches_start, plane  # from the result

    def __init__(self, Tensor source, Tensor target, down, across, Tensor argmax or None,
                 PackWeights weights, Epilogue epilogue):
        super().__init__(source, target, down, across, argmax, weights, epilogue, False)
        self.patches_start = self.scratch.size - self.spare
        self.plane = plane_size(SQUARES * self.pixel)
        self.scratch = Tensor(1, self.scratch.size + 16 * self.plane)
        self.cost *= 0.7

    cdef void correlate_rows(self, const real* x, Index row, real* result) noexcept nogil:
        cdef Index count = ceil_div(self.across.count, 2), runs = ceil_div(count, SQUARES), run
        cdef Span squares
        for run in range(runs):
            squares = share(count, run, runs)
            if squares.stop - squares.start == SQUARES:
                correlate_run(self, x, result, squares.start, SQUARES)
            else:
                correlate_run(self, x, result, squares.start, SQUARES - 1)


cdef inline void correlate_run(SampleWinograd op, const real* x, real* result, Index first,
                               int count) noexcept nogil:
    cdef vec products[16 * PRODUCTS]
    cdef real* patches = result + op.patches_start
    cdef const real* rows[4]
    cdef Index channel, round, o, square
    cdef int i
    for channel in range(op.source.channels):
        for i in range(4):
            rows[i] = x + i * op.line + 2 * first * op.pixel + channel * LANES
        transform(rows, 0, 1, 2 * count + 2, op.pixel, 4, 4, False, count,
                  patches + channel * count * LANES, LANES, (count - 1) * LANES, op.plane, False, 0)
    for round in range(ceil_div(op.outputs, OUTPUTS)):
        multiply_points(op, patches, &op.packed[round * OUTPUTS], <real*>products, count)
        for o in range(min(op.outputs - round * OUTPUTS, <Index>OUTPUTS)):
            for square in range(count):
                restore_square(op, <real*>&products[o * SQUARES + square], result, first + square,
                               round * OUTPUTS + o)


cdef inline void multiply_points(SampleWinograd op, const real* patches, const real* weights,
                                 real* products, int count) noexcept nogil:
    cdef vec sums[OUTPUTS][SQUARES]
    cdef vec values[SQUARES]
    cdef vec weight
    cdef Index inputs = op.source.channels, step = panel_step(op.outputs), plane = op.plane
    cdef Index weights_plane = plane_size(inputs * step), _point, channel
    cdef const real* x
    cdef const real* w
    cdef int o, i
    for _point in range(16):
        x, w, channel = patches, weights, inputs
        for o in range(OUTPUTS):
            for i in range(count):
                sums[o][i] = splat(0)
        while True:
            for i in range(count):
                values[i] = load(x + i * LANES)
            for o in range(OUTPUTS):
                weight = splat(w[o])
                for i in range(count):
                    sums[o][i] = vfma_into(weight, values[i], sums[o][i])
            x, w, channel = opaque(x + count * LANES), w + step, channel - 1
            if not channel:
                break
        for o in range(OUTPUTS):
            for i in range(count):
                store(products + (o * SQUARES + i) * LANES, sums[o][i])
        patches, weights = patches + plane, weights + weights_plane
        products = opaque(products + PRODUCTS * LANES)


cdef inline void restore_square(SampleWinograd op, const real* products, real* result, Index place,
                                Index channel) noexcept nogil:
    cdef const real* bias = op.epilogue.finish.bias if op.epilogue.pooled else NULL
    cdef vec half[2 * 4]
    cdef vec column[2]
    cdef vec square[4]
    cdef int j
    restore_rows(products, PRODUCTS * LANES, 2, 4, False, half)
    for j in range(2):
        restore_column(half, j, 2, 4, column)
        square[j], square[2 + j] = column[0], column[1]
    for j in range(4 if bias else 0):
        square[j] = square[j] + splat(bias[channel])
    store_square(op, square, result, place, channel)
