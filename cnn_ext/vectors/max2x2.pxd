# The maximum of 2×2 windows, which max-pools and the convolutions before them share.

from libc.math cimport INFINITY

from cnn_ext.engine cimport Index, Span, Tensor
from cnn_ext.vectors.simd cimport (
    LANES, at_most, either_nan, fence, less, load, mask, nan_where, real, splat, store, vec,
    vmax, vselect,
)

# So many, with the steps within one of them, and from each to the next.
cdef struct Windows:
    Index line, pitch, count, x_step, y_step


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
    cdef Index pitch = pooled.pitch, vectors = (channels.stop - channels.start) // LANES
    cdef Index row, i, out
    # A run goes along a pixel, in the order of memory, unless that has too few vectors.
    cdef Windows run = Windows(line, pitch, vectors, LANES, LANES)
    cdef Index runs = pooled.width, x_step = 2 * pitch, y_step = pitch
    if vectors < 4:
        run, runs = Windows(line, pitch, runs, x_step, y_step), vectors
        x_step = y_step = LANES
    x += channels.start
    for row in range(rows):
        for i in range(runs):
            out = row * pooled.width * pitch + channels.start + i * y_step
            if winners:
                halve_run(x + i * x_step, run, y + out, winners + out, rectify, True)
            else:
                halve_run(x + i * x_step, run, y + out, y, rectify, False)
        x += 2 * line


cdef inline void halve_run(const real* x, Windows run, real* y, real* winners, bint rectify,
                           bint training) noexcept nogil:
    cdef vec a, b, c, d
    cdef Index i
    for i in range(run.count):
        a, b = load(x), load(x + run.pitch)
        c, d = load(x + run.line), load(x + run.line + run.pitch)
        fence()  # or GCC loads each of them twice
        halve(a, b, c, d, y + i * run.y_step, winners + i * run.y_step, rectify, training)
        x += run.x_step
