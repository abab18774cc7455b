# The register tile behind every convolution, and the matrix product built from it.
#
#     C[m][n] = start + sum over k of A[m][k] * B[k][n]
#
#     A[m][k]  a[a_rows[m] + a_steps[k]]. Two offset tables stand in for an im2col copy.
#     B[k][n]  b[n // PANEL * b_panel + k * b_step + n % PANEL]
#     C[m][n]  c[c_rows[m] + n]
#     start    C itself with `accumulate`, else bias[n], else 0
#
# Nothing needs to be aligned. B and bias are read in whole vectors; C is written
# for exactly `columns` columns. Each sum runs over k in order, so how rows and columns are cut
# into tiles, or shared between threads, never changes a bit of the result.

from cnn_ext.engine cimport Index, Job, Span, ceil_div, share
from cnn_ext.simd cimport LANES, TILE_VECTORS, fence, load, real, relu, splat, store, vec, vfma

cdef extern from *:
    enum:
        PANEL "(TILE_VECTORS * LANES)"  # the columns of one tile

cdef enum:
    TALLEST = 9  # rows of a tile that is one vector wide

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
    bint accumulate, rectify


cdef inline void tile(const Product* p, const Index* a_rows, const Index* c_rows,
                      int height, int width) noexcept nogil:
    """`height` rows by `width` vectors. Constant sizes keep the sums in registers."""
    cdef vec sums[TALLEST][4]
    cdef vec b[4]
    cdef vec a
    cdef const real* rows[TALLEST]
    cdef const real* b_row = p.b
    cdef Index k, step
    cdef int m, n
    if p.accumulate:
        for m in range(height):
            for n in range(width):
                sums[m][n] = load(p.c + c_rows[m] + n * LANES)
    else:
        for n in range(width):
            a = splat(0)
            if p.bias:
                a = load(p.bias + n * LANES)
            for m in range(height):
                sums[m][n] = a
    for m in range(height):
        rows[m] = p.a + a_rows[m]
    for k in range(p.depth):
        step = p.a_steps[k]
        for n in range(width):
            b[n] = load(b_row + n * LANES)
        for m in range(height):
            a = splat(rows[m][step])
            for n in range(width):
                sums[m][n] = vfma(a, b[n], sums[m][n])
        b_row += p.b_step
    fence()  # C's addresses, if worked out before the loop, would spill from their registers
    if p.rectify:
        for m in range(height):
            for n in range(width):
                sums[m][n] = relu(sums[m][n])
    for m in range(height):
        for n in range(width):
            store(p.c + c_rows[m] + n * LANES, sums[m][n])


cdef inline void tile_column(const Product* p, int width) noexcept nogil:
    """Every row of a panel. A short last tile repeats its last row, and so stores it twice."""
    cdef Index a_last[TALLEST]
    cdef Index c_last[TALLEST]
    cdef const Index* a_rows = p.a_rows
    cdef const Index* c_rows = p.c_rows
    cdef Index left = p.rows, height, m
    while left > 0:
        # Eight sums hide the latency of an FMA, so a tile of fewer would be no faster.
        height = TALLEST if width == 1 else 6 if left > 8 or left == 5 or left == 6 else 4
        if left < height:
            for m in range(height):
                a_last[m], c_last[m] = a_rows[min(m, left - 1)], c_rows[min(m, left - 1)]
            a_rows, c_rows = a_last, c_last
        if width == 1:
            tile(p, a_rows, c_rows, TALLEST, 1)
        elif height == 6:
            tile(p, a_rows, c_rows, 6, width)
        else:
            tile(p, a_rows, c_rows, 4, width)
        a_rows += height
        c_rows += height
        left -= height


cdef inline void share_product(Index rows, Index columns, bint by_rows, const Job* job,
                               Span* my_rows, Span* my_columns) noexcept nogil:
    """This job's rows and columns: one of the two is shared out, columns in whole panels."""
    cdef Index panels = ceil_div(columns, PANEL)
    by_rows = by_rows or panels < job.parts
    my_rows[0] = share(rows, job.part, job.parts if by_rows else 1)
    my_columns[0] = share(panels, job.part, 1 if by_rows else job.parts)
    my_columns.start *= PANEL
    my_columns.stop = min(my_columns.stop * PANEL, columns)
