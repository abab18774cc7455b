# The register tile behind every convolution, and the matrix product built from it.
#
#     C[m][n] = start + sum over k of A[m][k] * B[k][n] + bias[n]
#
#     A[m][k]  a[a_rows[m] + a_steps[k]]. Two offset tables stand in for an im2col copy.
#     B[k][n]  b[n // PANEL * b_panel + k * b_step + n % PANEL]
#     C[m][n]  c[c_rows[m] + n]
#     start    C itself with `accumulate`, else 0
#
# The depth is at least 1. Nothing needs to be aligned. B and bias are read in whole vectors; C is
# written for exactly `columns` columns. Each sum runs over k in order, so how rows and columns are
# cut into tiles, or shared between threads, never changes a bit of the result.
#
# `in_runs` promises that a_steps is made of runs of RUN_STEPS neighbouring offsets. That only
# saves work on addresses.

from cnn_ext.engine cimport Index, Job, Span, ceil_div, share
from cnn_ext.vectors.simd cimport (
    LANES, TILE_VECTORS, fence, load, opaque, real, relu, splat, store, vec, vfma_into,
)

cdef extern from *:
    enum:
        PANEL "(TILE_VECTORS * LANES)"  # the columns of one tile

cdef enum:
    TALLEST = 9  # rows of a tile that is one vector wide
    RUN_STEPS = 8

cdef struct Product:
    const real* a
    const Index* a_rows
    const Index* a_steps
    const real* b
    Index b_step, b_panel
    real* c
    const Index* c_rows
    const real* bias
    Index rows, depth, columns
    bint accumulate, rectify, in_runs


cdef inline void advance_tile(vec[4]* sums, const real** rows, Index step, const real* b_row,
                              int height, int width, bint first) noexcept nogil:
    """One k. If it is the `first`, it starts the sums, which is faster than zeroing them."""
    cdef vec b[4]
    cdef vec a
    cdef int m, n
    for n in range(width):
        b[n] = load(b_row + n * LANES)
    for m in range(height):
        a = splat(rows[m][step])
        for n in range(width):
            if first:
                sums[m][n] = a * b[n]
            else:
                sums[m][n] = vfma_into(a, b[n], sums[m][n])


cdef inline void sum_steps(const Product* p, const Index* a_rows, const Index* c_rows,
                           vec[4]* sums, int height, int width) noexcept nogil:
    cdef const real* rows[TALLEST]
    cdef const real* b = p.b
    cdef const Index* step = p.a_steps
    cdef const Index* stop = step + p.depth
    cdef Index b_step = p.b_step
    cdef int m, n
    for m in range(height):
        rows[m] = opaque(p.a + a_rows[m])
    if p.accumulate:
        for m in range(height):
            for n in range(width):
                sums[m][n] = load(p.c + c_rows[m] + n * LANES)
    else:
        advance_tile(sums, rows, step[0], b, height, width, True)
        step, b = step + 1, b + b_step
    while step != stop:
        advance_tile(sums, rows, step[0], b, height, width, False)
        step, b = step + 1, b + b_step


cdef inline void sum_runs(const Product* p, const Index* a_rows, vec[4]* sums, int height,
                          int width) noexcept nogil:
    """The same sums. Within a run, every offset into A and B is a constant."""
    cdef const real* rows[TALLEST]
    cdef const real* b = p.b
    cdef const Index* step = p.a_steps
    cdef const Index* last = step + p.depth - RUN_STEPS
    cdef int m, k
    for m in range(height):
        rows[m] = opaque(p.a + step[0] + a_rows[m])
    advance_tile(sums, rows, 0, b, height, width, True)
    while True:
        for k in range(1, RUN_STEPS):
            advance_tile(sums, rows, k, b + k * width * LANES, height, width, False)
        if step == last:
            return
        for m in range(height):
            rows[m] = opaque(rows[m] + (step[RUN_STEPS] - step[0]))
        step, b = step + RUN_STEPS, b + RUN_STEPS * width * LANES
        advance_tile(sums, rows, 0, b, height, width, False)


cdef inline void tile(const Product* p, const Index* a_rows, const Index* c_rows,
                      int height, int width, bint in_runs) noexcept nogil:
    """`height` rows by `width` vectors. Constant sizes keep the sums in registers."""
    cdef vec sums[TALLEST][4]
    cdef int m, n
    if in_runs:
        sum_runs(p, a_rows, sums, height, width)
    else:
        sum_steps(p, a_rows, c_rows, sums, height, width)
    fence()  # C's addresses, if worked out before the loop, would spill from their registers
    if p.bias:
        for n in range(width):
            for m in range(height):
                sums[m][n] = sums[m][n] + load(p.bias + n * LANES)
    if p.rectify:
        for m in range(height):
            for n in range(width):
                sums[m][n] = relu(sums[m][n])
    for m in range(height):
        for n in range(width):
            store(p.c + c_rows[m] + n * LANES, sums[m][n])


cdef inline void tile_column(const Product* p, int width, bint in_runs) noexcept nogil:
    """Every row of a panel. A short last tile repeats its last row, and so stores it twice."""
    cdef Index a_last[TALLEST]
    cdef Index c_last[TALLEST]
    cdef const Index* a_rows = p.a_rows
    cdef const Index* c_rows = p.c_rows
    cdef Index left = p.rows, m
    cdef int tall = TALLEST if width == 1 else 6
    while left > 0:
        # Eight sums hide the latency of an FMA, so a tile of fewer would be no faster.
        if left < tall and (width == 1 or left != 4):
            for m in range(tall):
                a_last[m], c_last[m] = a_rows[min(m, left - 1)], c_rows[min(m, left - 1)]
            a_rows, c_rows = a_last, c_last
        if width == 1 or left > 8 or left == 5 or left == 6:
            while True:
                tile(p, a_rows, c_rows, tall, width, in_runs)
                a_rows, c_rows, left = a_rows + tall, c_rows + tall, left - tall
                if left <= 8:
                    break
        else:
            tile(p, a_rows, c_rows, 4, width, in_runs)
            a_rows, c_rows, left = a_rows + 4, c_rows + 4, left - 4


cdef inline void share_product(Index rows, Index columns, bint by_rows, const Job* job,
                               Span* my_rows, Span* my_columns) noexcept nogil:
    """This job's rows and columns: one of the two is shared out, columns in whole panels."""
    cdef Index panels = ceil_div(columns, PANEL)
    by_rows = by_rows or panels < job.parts
    my_rows[0] = share(rows, job.part, job.parts if by_rows else 1)
    my_columns[0] = share(panels, job.part, 1 if by_rows else job.parts)
    my_columns.start *= PANEL
    my_columns.stop = min(my_columns.stop * PANEL, columns)
