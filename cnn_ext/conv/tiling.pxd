# What the passes of Winograd's method share: tiles, and their transforms (see transforms.pxd).

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div
from cnn_ext.vectors.simd cimport real

# A tile's sample, and its first row and column of outputs.
cdef struct Place:
    Index sample, y, x

# Transformed tiles, as [point][tile][channel].
cdef struct Planes:
    real* data
    Index tile_step, plane


cdef class Tiled(Op):
    cdef Tensor source, target
    cdef Index height, width, top, left  # the last two are padding
    cdef int side, patch  # of a tile, and of what it reads
    cdef bint bfloat16
    cdef Index points, tiles_across, tiles
    cdef const real[::1] zeros  # a row of them

    cdef void transform_source(self, const Job* job, Span tiles, Span channels, Planes planes,
                               bint paired) noexcept nogil
    cdef void transform_target(self, const Job* job, Span tiles, Span channels,
                               Planes planes) noexcept nogil


cdef inline Index plane_size(Index reals) noexcept nogil:
    """An odd number of cache lines, so that the planes do not evict each other."""
    return (ceil_div(reals, 16) | 1) * 16


cdef inline Place place_of(Tiled op, Index tile) noexcept nogil:
    return Place(tile // op.tiles, tile % op.tiles // op.tiles_across * op.side,
                 tile % op.tiles % op.tiles_across * op.side)


cdef inline void move_on(Tiled op, Place* place, Index tiles) noexcept nogil:
    """To the end of the row at most."""
    place.x += tiles * op.side
    if place.x >= op.width:
        place.x, place.y = 0, place.y + op.side
        if place.y >= op.height:
            place.y, place.sample = 0, place.sample + 1
