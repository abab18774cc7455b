# A kernel's walk over an image. See sweep.pyx.

from cnn_ext.conv.epilogue cimport Epilogue
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.tile cimport Range
from cnn_ext.vectors.simd cimport real

# Position i of `count` reads the source at low + skip * (i * step + (0 .. reach - 1)), and writes
# the target at first + i * stride. The positions of one tile or strip are `spread` apart.
cdef struct Axis:
    Index count, step, low, reach, skip, first, stride, spread

# Some whole rows of positions: of one sample, or all the rows of several.
cdef struct Block:
    const real* window  # what they read
    real* target        # where the first one's result goes
    Range upcoming      # what the next block will read of the source, if that is worth fetching
    Index samples, rows, pixels
    bint first          # of its job


cdef inline Index extent(const Axis* axis, Index count) noexcept nogil:
    """How much of a window `count` neighbouring positions read."""
    return (count - 1) * axis.step + axis.reach


cdef inline Span landing(Index origin, Index step, Index count, Span within) noexcept nogil:
    """Those of `count` places, from `origin` on, that lie `within`."""
    if step == 1:  # which spares two divisions
        return Span(max(within.start - origin, 0), min(within.stop - origin, count))
    return Span(ceil_div(max(within.start - origin, 0), step),
                min(ceil_div(max(within.stop - origin, 0), step), count))


cdef Axis axis_of(walk)
cdef outer_sum(a, b, c)
cdef Index affordable_sums(Index size, Index pixels, Index pixels_each)


cdef class Sweep(Op):
    cdef Tensor source, target
    cdef Axis down, across
    cdef Index height, width, target_width  # the first two of the source
    cdef Index groups, inputs, outputs  # channels of one group
    cdef Index block_samples, block_rows
    cdef Index pitch, line, plane  # steps in a window: to the next pixel, row and sample
    cdef Index bands, band_step  # images in a window, and the step to a pixel's next LINE
    cdef bint copied, pooled, paired
    cdef const Index[::1] pixels, taps  # offsets into a window; `depth` taps for each group
    cdef const Index[::1] lines  # where in `taps` each in channel starts each kernel row
    cdef Index depth

    cdef Index reserve(self, Index reals)
    cdef block_offsets(self, Index sample_step, Index row_step, Index column_step)
    cdef void sweep(self, const Job* job, Span rows, Span chosen) noexcept nogil
    cdef const real* window(self, const Job* job, Index first, Index samples, Index row,
                            Index rows) noexcept nogil
    cdef void visit(self, const Job* job, const Block* block, Span chosen) noexcept nogil


cdef class Filter(Sweep):
    cdef PackWeights weights
    cdef Epilogue epilogue

    cdef void run(self, const Job* job) noexcept nogil
    cdef void run_late(self, const Block* block, Span channels) noexcept nogil


cdef class GradientSweep(Sweep):
    cdef void keep_sums(self, Tensor sums, Index pixels_each)
