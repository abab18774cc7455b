# What the passes of Winograd's method share: tiles, and their transforms (see transforms.pxd).

from cnn_ext.conv.sweep cimport Axis
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div
from cnn_ext.vectors.simd cimport real

# A tile's sample, and its row and column among the tiles.
cdef struct Place:
    Index sample, row, column

# A block's tiles are sorted by kind, so that those which need a point lie together.
cdef enum:
    NARROW, WHOLE, LOW, SMALL, KINDS

# Where each kind's tiles start, and where the last stops.
cdef struct Slots:
    Index of[KINDS + 1]

# Transformed tiles, as [point][slot][channel].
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
    cdef const Index[:, ::1] ys, xs  # the start and length of each row and column of tiles
    cdef int side, patch  # of a tile, and of what it reads
    cdef bint flat, turned, bfloat16
    cdef Index points, tiles_across, tiles
    cdef const real[::1] zeros  # a row of them

    cdef void transform_source(self, const Job* job, Span tiles, Slots slots, Index piece,
                               Span channels, Planes planes, bint paired) noexcept nogil
    cdef void transform_target(self, const Job* job, Span tiles, Slots slots, Span channels,
                               Planes planes) noexcept nogil


cdef inline Index plane_size(Index reals) noexcept nogil:
    """An odd number of cache lines, so that the planes do not evict each other."""
    return (ceil_div(reals, 16) | 1) * 16


cdef inline bint is_far(Tensor tensor) noexcept nogil:
    """Whether prefetching repays its instructions."""
    return tensor.count * tensor.size > 1 << 17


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


cdef inline int kind_of(Tiled op, Index row, Index column) noexcept nogil:
    cdef bint narrow = op.xs[column, 1] < op.side
    if op.ys[row, 1] < op.side and not op.flat:
        return SMALL if narrow else LOW
    return NARROW if narrow else WHOLE


cdef inline Slots slots_of(Tiled op, Span tiles) noexcept nogil:
    cdef Place place = place_of(op, tiles.start)
    cdef Slots slots
    cdef Index _
    cdef int kind
    for kind in range(KINDS + 1):
        slots.of[kind] = 0
    for _ in range(tiles.start, tiles.stop):
        slots.of[kind_of(op, place.row, place.column) + 1] += 1
        move_on(op, &place, 1)
    for kind in range(KINDS):
        slots.of[kind + 1] += slots.of[kind]
    return slots


cdef inline Index take(Slots* slots, int kind, Index count) noexcept nogil:
    """The first of the next `count` of that kind."""
    slots.of[kind] += count
    return slots.of[kind] - count


cdef inline Span needing(Tiled op, const Slots* slots, Index point) noexcept nogil:
    """The slots of the tiles that need it."""
    cdef bint last_row = point >= op.patch * (op.patch - 1)
    cdef bint last_column = (point % 6 == 5) if op.patch == 6 else (point % 4 == 3)
    return Span(slots.of[WHOLE if last_column else NARROW],
                slots.of[LOW if last_row else SMALL if last_column else KINDS])
