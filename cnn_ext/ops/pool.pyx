# Pooling. Each output row and column has a window: (start, stop, step, divisor), already cut to
# the image. Padding, ceil_mode, dilation and adaptive sizes are all in those tables.

from libc.math cimport INFINITY, isnan
from libc.string cimport memset

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.vectors.max2x2 cimport halve_rows, unless_rectified
from cnn_ext.vectors.simd cimport (
    LANES, at, at_most, equal, fetch, less, load, mask, only_first, real, relu, splat, store,
    sum_lanes, vec, vfma, vmax, vselect,
)

cdef struct Window:
    Index start, stop, step, divisor


cdef class Pool(Op):
    """`image` is x or dx, and `pooled` is y or dy."""

    cdef Tensor image, pooled, winners
    cdef const Index[:, ::1] row_windows, column_windows
    cdef bint rectify
    cdef bint halving  # a max-pool of 2×2 windows side by side, by far the most common kind

    def __init__(self, Tensor image, Tensor pooled, const Index[:, ::1] rows,
                 const Index[:, ::1] columns, bint halving, Tensor winners or None,
                 bint rectify=False):
        self.image, self.pooled, self.winners = image, pooled, winners
        self.tensors = (image, pooled) if winners is None else (image, pooled, winners)
        self.row_windows, self.column_windows, self.rectify = rows, columns, rectify
        self.halving = halving
        self.cost, self.max_parts = 2.0 * image.count * image.size / LANES, pooled.height

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index n
        cdef real* winners = NULL
        for n in range(job.count):
            if self.winners is not None:
                winners = at(self.winners, job) + n * self.pooled.size
            self.sample(job, at(self.image, job) + n * self.image.size,
                        at(self.pooled, job) + n * self.pooled.size, winners)

    cdef void sample(self, const Job* job, real* image, real* pooled,
                     real* winners) noexcept nogil:
        pass


cdef inline const Window* windows(const Index* table) noexcept nogil:
    return <const Window*>table


cdef inline void challenge(vec value, real tap, vec* best, vec* winner) noexcept nogil:
    """As in PyTorch, the first of equal values wins, and so does the last NaN."""
    cdef mask wins = ~at_most(value, best[0]) & (equal(best[0], best[0]) | ~equal(value, value))
    best[0] = vselect(wins, value, best[0])
    winner[0] = vselect(wins, splat(tap), winner[0])


cdef inline vec window_maximum(const real* x, Index tall, Index wide, Index down, Index across,
                               bint careful, vec* winner, vec* total) noexcept nogil:
    """Unless `careful`, it takes half the steps, and only `total` shows that it met a NaN."""
    cdef vec best = splat(-INFINITY), value
    cdef Index i, j
    cdef real tap = 0
    winner[0], total[0] = splat(0), splat(0)
    for i in range(tall):
        for j in range(wide):
            value = load(x + i * down + j * across)
            if careful:
                challenge(value, tap, &best, winner)
            else:
                winner[0] = vselect(less(best, value), splat(tap), winner[0])
                best, total[0] = vmax(value, best), total[0] + value
            tap += 1
    return best


cdef inline bint pool_rows(Pool pool, Span rows, const real* x, real* y, real* winners,
                           bint training, bint careful) noexcept nogil:
    """Returns whether the results are sure to be right."""
    cdef Index pitch = pool.image.pitch, line = pool.image.width * pitch, width = pool.pooled.width
    cdef Index channels = pool.image.channels, out = rows.start * width * pitch
    cdef Index row, column, v, tall, wide
    cdef bint rectify = pool.rectify
    cdef const real* corner
    cdef Window down, across
    cdef vec best, winner, total, check = splat(0)
    for row in range(rows.start, rows.stop):
        down = windows(&pool.row_windows[0, 0])[row]
        tall = taps_in(down)
        for column in range(width):
            across = windows(&pool.column_windows[0, 0])[column]
            wide, corner = taps_in(across), x + down.start * line + across.start * pitch
            for v in range(pitch // LANES):
                if tall == 3 and wide == 3 and not careful:  # constants unroll the usual window
                    best = window_maximum(corner + v * LANES, 3, 3, down.step * line,
                                          across.step * pitch, False, &winner, &total)
                elif (wide == 1 or tall == 1) and not careful:  # one loop is enough
                    best = window_maximum(corner + v * LANES, tall * wide, 1,
                                          down.step * line if wide == 1 else across.step * pitch,
                                          0, False, &winner, &total)
                else:
                    best = window_maximum(corner + v * LANES, tall, wide, down.step * line,
                                          across.step * pitch, careful, &winner, &total)
                if channels - v * LANES < LANES:
                    total = only_first(channels - v * LANES, total)
                check = check + total
                if rectify:
                    best = relu(best)
                store(y + out, best)
                if training:
                    store(winners + out, unless_rectified(rectify, best, winner))
                out += LANES
    return not isnan(sum_lanes(check))


cdef class MaxPoolForward(Pool):
    """y = the largest x in each window, then ReLU if `rectify`.

    `winners`, if given, gets its place in the window.
    """

    cdef void sample(self, const Job* job, real* x, real* y, real* winners) noexcept nogil:
        cdef Span mine = share(self.pooled.height, job.part, job.parts)
        cdef Index pitch = self.image.pitch, line = self.image.width * pitch
        cdef Index out = mine.start * self.pooled.width * pitch
        if self.halving:
            halve_rows(x + 2 * mine.start * line, line, self.pooled, mine.stop - mine.start,
                       share(pitch, 0, 1), y + out, winners + out if winners else NULL,
                       self.rectify)
        elif not (pool_rows(self, mine, x, y, winners, True, False) if winners
                  else pool_rows(self, mine, x, y, NULL, False, False)):
            pool_rows(self, mine, x, y, winners, winners != NULL, True)


cdef inline Index taps_in(Window window) noexcept nogil:
    if window.step == 1:
        return window.stop - window.start
    return ceil_div(window.stop - window.start, window.step)


cdef inline vec if_winner(vec winner, real tap, vec dy) noexcept nogil:
    return vselect(equal(winner, splat(tap)), dy, splat(0))


cdef class PoolBackward(Pool):
    """Adds each dy to the dx of its window's winner or, with no `winners`, shares it evenly.

    Jobs share out the rows of dx, since windows may overlap.
    """

    cdef void sample(self, const Job* job, real* dx, real* dy, real* winners) noexcept nogil:
        if self.halving:
            self.unhalve(job, dx, dy, winners)
            return
        cdef Span mine = share(self.image.height, job.part, job.parts)
        cdef Index pitch = self.image.pitch, line = self.image.width * pitch
        cdef Index row, column, out, i, j, v, wide, y
        cdef Window down, across
        cdef real* target
        cdef vec weight, amount
        memset(dx + mine.start * line, 0, (mine.stop - mine.start) * line * sizeof(real))
        for row in range(self.pooled.height):
            down = windows(&self.row_windows[0, 0])[row]
            for i in range(taps_in(down)):
                y = down.start + i * down.step
                if not mine.start <= y < mine.stop:
                    continue
                for column in range(self.pooled.width):
                    across = windows(&self.column_windows[0, 0])[column]
                    wide, out = taps_in(across), (row * self.pooled.width + column) * pitch
                    weight = splat(<real>1 / <real>(down.divisor * across.divisor))
                    for j in range(wide):
                        target = dx + y * line + (across.start + j * across.step) * pitch
                        for v in range(pitch // LANES):
                            amount = load(dy + out + v * LANES)
                            if winners:
                                amount = if_winner(load(winners + out + v * LANES),
                                                   <real>(i * wide + j), amount)
                            else:
                                amount = amount * weight
                            store(target + v * LANES, load(target + v * LANES) + amount)

    cdef void unhalve(self, const Job* job, real* dx, const real* dy,
                      const real* winners) noexcept nogil:
        cdef Span mine = share(self.pooled.height, job.part, job.parts)
        cdef Index pitch = self.image.pitch, line = self.image.width * pitch
        cdef Index width = self.pooled.width, unused = line - 2 * width * pitch, row, _, __
        cdef Index out = mine.start * width * pitch
        cdef real* target
        cdef vec winner, amount
        for row in range(mine.start, mine.stop):
            target = dx + 2 * row * line
            for _ in range(width):
                for __ in range(pitch // LANES):
                    winner, amount = load(winners + out), load(dy + out)
                    store(target, if_winner(winner, 0, amount))
                    store(target + pitch, if_winner(winner, 1, amount))
                    store(target + line, if_winner(winner, 2, amount))
                    store(target + line + pitch, if_winner(winner, 3, amount))
                    target += LANES
                    out += LANES
                target += pitch
            if unused:
                memset(target, 0, unused * sizeof(real))
                memset(target + line, 0, unused * sizeof(real))
        if job.part == job.parts - 1:
            row = 2 * self.pooled.height
            memset(dx + row * line, 0, (self.image.height - row) * line * sizeof(real))


cdef inline vec window_sum(const real* x, Index tall, Index wide, Index line, Index pitch,
                           vec weight, const real* ahead) noexcept nogil:
    """Scaling each term, not the sum, keeps the largest floats from overflowing."""
    cdef vec total = splat(0), of_row
    cdef Index i, j
    for i in range(tall):
        of_row = splat(0)
        for j in range(wide):
            if ahead:
                fetch(ahead + i * line + j * LANES)
            of_row = vfma(load(x + i * line + j * pitch), weight, of_row)
        total = total + of_row
    return total


cdef class AvgPoolForward(Pool):
    """y = the sum of each window over its divisor."""

    cdef void sample(self, const Job* job, real* x, real* y, real* winners) noexcept nogil:
        cdef Span mine = share(self.pooled.height, job.part, job.parts)
        cdef Index pitch = self.image.pitch, line = self.image.width * pitch, row, column, v
        cdef Index tall, wide
        cdef Window down, across
        cdef vec weight
        cdef const real* corner
        y += mine.start * self.pooled.width * pitch
        for row in range(mine.start, mine.stop):
            down = windows(&self.row_windows[0, 0])[row]
            for column in range(self.pooled.width):
                across = windows(&self.column_windows[0, 0])[column]
                tall, wide = down.stop - down.start, across.stop - across.start
                corner = x + down.start * line + across.start * pitch
                weight = splat(<real>1 / <real>(down.divisor * across.divisor))
                for v in range(pitch // LANES):
                    if tall == 3 and wide == 3:
                        store(y, window_sum(corner + v * LANES, 3, 3, line, pitch, weight, NULL))
                    else:  # the processor's own prefetching does not follow a loop down channels
                        store(y, window_sum(corner + v * LANES, tall, wide, line, pitch, weight,
                                            corner + line + v * wide * LANES))
                    y += LANES
