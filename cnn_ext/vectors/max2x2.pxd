# The maximum of 2×2 windows, which max-pools and the convolutions before them share.

from libc.math cimport INFINITY

from cnn_ext.engine cimport Index, Span, Tensor
from cnn_ext.vectors.simd cimport (
    LANES, at_most, either_nan, fence, less, load, mask, nan_where, real, splat, store, vec,
    vmax, vselect,
)


cdef inline vec largest_of(vec a, vec b, vec c, vec d) noexcept nogil:
    return nan_where(either_nan(a, b) | either_nan(c, d), vmax(vmax(a, b), vmax(c, d)))


cdef inline vec knock_out(vec a, vec b, vec c, vec d, vec* winner) noexcept nogil:
    """The largest of a 2×2 window, and its place from 0 to 3, as PyTorch breaks ties."""
    cdef mask b_wins = less(a, b) | either_nan(b, b), d_wins = less(c, d) | either_nan(d, d)
    cdef vec upper = vselect(b_wins, b, a), lower = vselect(d_wins, d, c)
    cdef mask lower_wins = less(upper, lower) | either_nan(lower, lower)
    winner[0] = vselect(lower_wins, splat(2) + one_if(d_wins), one_if(b_wins))
    return vselect(lower_wins, lower, upper)


cdef inline vec unless_rectified(bint rectify, vec best, vec winner) noexcept nogil:
    """A window that ReLU turns to 0 has no winner (NaN), and so passes no gradient back."""
    if rectify:
        return nan_where(at_most(best, splat(0)), winner)
    return winner


cdef inline vec one_if(mask condition) noexcept nogil:
    return vselect(condition, splat(1), splat(0))


cdef inline void halve(vec a, vec b, vec c, vec d, real* y, real* winner, bint rectify,
                       bint training) noexcept nogil:
    """Store what a 2×2 window gives."""
    cdef vec best, place
    if training:
        best = knock_out(a, b, c, d, &place)
        store(winner, unless_rectified(rectify, best, place))
    else:
        best = largest_of(a, b, c, d)
    store(y, vmax(splat(0 if rectify else -INFINITY), best))


cdef inline void halve_rows(const real* x, Index line, Tensor pooled, Index rows, Span channels,
                            real* y, real* winners, bint rectify) noexcept nogil:
    """Max-pool 2 * `rows` rows of x, which are `line` apart, into rows like those of `pooled`."""
    cdef Index pitch = pooled.pitch, width = pooled.width, row, v, out
    for row in range(rows):
        for v in range(channels.start // LANES, channels.stop // LANES):
            out = row * width * pitch + v * LANES
            if winners:
                halve_row(x + v * LANES, line, pitch, width, y + out, winners + out, rectify, True)
            else:
                halve_row(x + v * LANES, line, pitch, width, y + out, y, rectify, False)
        x += 2 * line


cdef inline void halve_row(const real* x, Index line, Index pitch, Index width, real* y,
                           real* winners, bint rectify, bint training) noexcept nogil:
    cdef vec a, b, c, d
    cdef Index column
    for column in range(width):
        a, b, c, d = load(x), load(x + pitch), load(x + line), load(x + line + pitch)
        fence()  # or GCC loads each of them twice
        halve(a, b, c, d, y + column * pitch, winners + column * pitch, rectify, training)
        x += 2 * pitch
