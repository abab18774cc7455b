# What the passes of Winograd's method share: tiles, and their transforms (see transforms.pxd).

from cnn_ext.conv.sweep cimport Axis
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div
from cnn_ext.vectors.simd cimport real

# A tile's sample, and its row and column among the tiles.
cdef struct Place:
    Index sample, row, column

# Transformed tiles, as [point][tile][channel].
cdef struct Planes:
    real* data
    Index tile_step, plane

# A tensor's sample as the tiles see it, and the steps to its next row and pixel.
cdef struct Image:
    Index height, width, line, pitch


cdef class Tiled(Op):
    cdef Tensor source, target
    cdef Axis down, across
    cdef const Index[:, ::1] origins  # the row and column that each piece of the kernel reads first
    cdef const Index[:, ::1] used  # each piece's points that count; `points` marks the end
    cdef const Index[::1] ys, xs  # the first output of each row and column of tiles
    cdef int side, patch  # of a tile, and of what it reads
    cdef bint flat, turned, bfloat16
    cdef Index points, tiles_across, tiles
    cdef const real[::1] zeros  # a row of them

    cdef void transform_source(self, const Job* job, Span tiles, Index piece, Span channels,
                               Planes planes, bint paired) noexcept nogil
    cdef void transform_target(self, const Job* job, Span tiles, Span channels,
                               Planes planes) noexcept nogil


cdef inline Index plane_size(Index reals) noexcept nogil:
    """An odd number of cache lines, so that the planes do not evict each other."""
    return (ceil_div(reals, 16) | 1) * 16


cdef inline Image image_of(Tiled op, Tensor tensor) noexcept nogil:
    if op.turned:
        return Image(tensor.width, tensor.height, tensor.pitch, tensor.width * tensor.pitch)
    return Image(tensor.height, tensor.width, tensor.width * tensor.pitch, tensor.pitch)


cdef inline Place place_of(Tiled op, Index tile) noexcept nogil:
    return Place(tile // op.tiles, tile % op.tiles // op.tiles_across,
                 tile % op.tiles % op.tiles_across)


cdef inline void move_on(Tiled op, Place* place, Index tiles) noexcept nogil:
    """To the end of the row at most."""
    place.column += tiles
    if place.column == op.tiles_across:
        place.column, place.row = 0, place.row + 1
        if place.row == op.ys.shape[0]:
            place.row, place.sample = 0, place.sample + 1


cdef inline Index reached(const Axis* axis, Index start) noexcept nogil:
    """How many positions lie on the grid of the tile at `start`, counting from its first."""
    return axis.count - start if axis.spread == 1 else ceil_div(axis.count - start, axis.spread)
