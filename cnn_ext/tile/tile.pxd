# The register tile behind every convolution, and the matrix product built from it.
#
#     C[m][n] = clamp(start + sum over k of A[m][k] * B[k][n] + addend[m][n])
#
#     A[m][k]  a[a_rows[m] + a_steps[k]]. Two offset tables stand in for an im2col copy.
#     B[k][n]  b[n // PANEL * b_panel + k * b_step + n % PANEL]
#     C[m][n]  c[c_rows[m] + n]. The addend lies alike, and may be C.
#     start    C itself with `accumulate`, which needs whole vectors of columns, else bias[n] or 0
#
# Nothing needs to be aligned. B and bias are read in whole vectors; C is written for exactly
# `columns` columns. Each sum runs over k in order, so how rows and columns are cut into tiles, or
# shared between threads, never changes a bit of the result.
#
# With `bfloat16`, each entry of A and B is a pair (see bfloat16.h), and * is their dot product.
#
# The rest only saves time. `in_runs` promises that a_steps is made of runs of RUN_STEPS
# neighbouring offsets. `far` says that C and the addend are unlikely to be in cache. `wanted` is
# memory that will be read next, which the tiles fetch a little at a time as they go. With `far_b`,
# it is only fetched during the last panel of B, and each panel before that fetches the next.

from cnn_ext.engine cimport Index, Job, Span, ceil_div, share
from cnn_ext.vectors.bfloat16 cimport dot_pairs_into
from cnn_ext.vectors.maths cimport clamp
from cnn_ext.vectors.simd cimport (
    LANES, TILE_VECTORS, claim, fence, fetch, load, opaque, real, splat, store, vec, vfma_into,
)


cdef extern from *:
    enum:
        PANEL "(TILE_VECTORS * LANES)"  # the columns of one tile
        LINE "((int)(64 / sizeof(real)))"  # the reals in a cache line

cdef enum:
    TALLEST = 9  # rows of a tile that is one vector wide
    RUN_STEPS = 8
    FETCHED_STEPS = 3  # a run fetches as much as this many of its steps read of B

# What happens to a sum on its way from a register to memory. Either pointer may be NULL.
cdef struct Finish:
    const real* bias
    const real* addend
    real low, high
    bint clamps

cdef struct Range:
    const real* start
    Index size

cdef struct Product:
    const real* a
    const Index* a_rows
    const Index* a_steps
    const real* b
    Index b_step, b_panel
    real* c
    const Index* c_rows
    Index rows, depth, columns
    Finish finish
    Range wanted
    bint far_b
    bint accumulate, bfloat16, in_runs, far

# A tile's sizes and kind. As constants, they keep its sums in registers.
cdef struct Form:
    int height, width
    bint in_runs, bfloat16


cdef inline vec finished(const Finish* finish, vec value, Index offset) noexcept nogil:
    """For a sum that has its bias already."""
    if finish.addend:
        value = value + load(finish.addend + offset)
    return clamp(value, splat(finish.low), splat(finish.high)) if finish.clamps else value


cdef inline void advance_tile(vec[4]* sums, const real** rows, Index step, const real* b_row,
                              Index b_panel, Form form) noexcept nogil:
    """One k."""
    cdef vec b[4]
    cdef vec a
    cdef int m, n
    for n in range(form.width):
        b[n] = load(b_row + n // TILE_VECTORS * b_panel + n % TILE_VECTORS * LANES)
    for m in range(form.height):
        a = splat(rows[m][step])
        for n in range(form.width):
            if form.bfloat16:
                sums[m][n] = dot_pairs_into(a, b[n], sums[m][n])
            else:
                sums[m][n] = vfma_into(a, b[n], sums[m][n])


cdef inline void sum_steps(const Product* p, const Index* a_rows, vec[4]* sums, const real* ahead,
                           Form form) noexcept nogil:
    cdef const real* rows[TALLEST]
    cdef const real* b = p.b
    cdef const Index* step = p.a_steps
    cdef const Index* stop = step + p.depth
    cdef Index b_step = p.b_step
    cdef int m
    for m in range(form.height):
        rows[m] = opaque(p.a + a_rows[m])
    while True:
        if form.width > 1 and ahead:
            fetch(ahead)
            ahead += LINE
        advance_tile(sums, rows, step[0], b, p.b_panel, form)
        step, b = step + 1, b + b_step
        if step == stop:
            return


cdef inline void sum_runs(const Product* p, const Index* a_rows, vec[4]* sums, const real* ahead,
                          Form form) noexcept nogil:
    """The same sums. Within a run, every offset into A and B is a constant."""
    cdef const real* rows[TALLEST]
    cdef const real* b = p.b
    cdef const Index* step = p.a_steps
    cdef const Index* last = step + p.depth - RUN_STEPS
    cdef int m, k
    for m in range(form.height):
        rows[m] = opaque(p.a + step[0] + a_rows[m])
    while True:
        if ahead:
            for k in range(FETCHED_STEPS * form.width * LANES // LINE):
                fetch(ahead + k * LINE)
            ahead += FETCHED_STEPS * form.width * LANES
        for k in range(RUN_STEPS):
            advance_tile(sums, rows, k, b + k * form.width * LANES, 0, form)
        if step == last:
            return
        for m in range(form.height):
            rows[m] = opaque(rows[m] + (step[RUN_STEPS] - step[0]))
        step, b = step + RUN_STEPS, b + RUN_STEPS * form.width * LANES


cdef inline void tile(const Product* p, const Index* a_rows, const Index* c_rows,
                      const real* ahead, Form form) noexcept nogil:
    cdef vec sums[TALLEST][4]
    cdef vec start, low, high
    cdef real* c
    cdef int m, n
    if p.far:
        for m in range(form.height):
            for n in range(ceil_div(form.width * LANES, LINE)):
                claim(p.c + c_rows[m] + n * LINE)
                if p.finish.addend:
                    fetch(p.finish.addend + c_rows[m] + n * LINE)
    if p.accumulate:
        for m in range(form.height):
            for n in range(form.width):
                sums[m][n] = load(p.c + c_rows[m] + n * LANES)
    else:
        for n in range(form.width):
            start = load(p.finish.bias + n * LANES) if p.finish.bias else splat(0)
            for m in range(form.height):
                sums[m][n] = start
    if form.in_runs:
        sum_runs(p, a_rows, sums, ahead, form)
    else:
        sum_steps(p, a_rows, sums, ahead, form)
    fence()  # C's addresses, if worked out before the loop, would spill from their registers
    if p.finish.addend:
        for m in range(form.height):
            for n in range(form.width):
                sums[m][n] = sums[m][n] + load(p.finish.addend + c_rows[m] + n * LANES)
    if p.finish.clamps:
        low, high = splat(p.finish.low), splat(p.finish.high)
        for m in range(form.height):
            c = p.c + c_rows[m]
            for n in range(form.width):
                store(c + n * LANES, clamp(sums[m][n], low, high))
                fence()  # so that the clamps and the stores overlap
    else:
        for m in range(form.height):
            for n in range(form.width):
                store(p.c + c_rows[m] + n * LANES, sums[m][n])


cdef inline void tile_column(const Product* p, int width, bint in_runs,
                             bint bfloat16) noexcept nogil:
    """Every row of a panel. A short last tile repeats its last row, and so stores it twice."""
    cdef Index a_last[TALLEST]
    cdef Index c_last[TALLEST]
    cdef const Index* a_rows = p.a_rows
    cdef const Index* c_rows = p.c_rows
    cdef const real* ahead
    cdef Index left = p.rows, fetched = 0, m
    cdef Form tall, low
    tall.height, tall.width = TALLEST if width == 1 else 4 if width > TILE_VECTORS else 6, width
    tall.in_runs, tall.bfloat16 = in_runs, bfloat16
    low, low.height = tall, 8 if width == 1 else 4
    while left > 0:
        ahead = p.wanted.start + fetched if fetched < p.wanted.size else NULL
        # Eight sums hide the latency of an FMA, so a tile of fewer would be no faster.
        # A low tile is taken if that makes no more tiles.
        if left < (tall.height if left == 5 else low.height):
            for m in range(tall.height):
                a_last[m], c_last[m] = a_rows[min(m, left - 1)], c_rows[min(m, left - 1)]
            a_rows, c_rows = a_last, c_last
        if (left > 8 * ceil_div(left, TALLEST) if width == 1
                else tall.height != 6 or left > 8 or left == 5 or left == 6):
            tile(p, a_rows, c_rows, ahead, tall)
            m = tall.height
        else:
            tile(p, a_rows, c_rows, ahead, low)
            m = low.height
        a_rows, c_rows, left = a_rows + m, c_rows + m, left - m
        if in_runs:
            fetched += p.depth // RUN_STEPS * FETCHED_STEPS * width * LANES
        else:
            fetched += p.depth * LINE


cdef inline void share_product(Index rows, Index columns, bint by_rows, const Job* job,
                               Span* my_rows, Span* my_columns) noexcept nogil:
    """This job's rows and columns: one of the two is shared out, columns in whole panels."""
    cdef Index panels = ceil_div(columns, PANEL)
    by_rows = by_rows or panels < job.parts
    my_rows[0] = share(rows, job.part, job.parts if by_rows else 1)
    my_columns[0] = share(panels, job.part, 1 if by_rows else job.parts)
    my_columns.start *= PANEL
    my_columns.stop = min(my_columns.stop * PANEL, columns)
