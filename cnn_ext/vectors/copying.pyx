# Copies of a matrix between any two layouts, transposing squares in registers.

from cnn_ext.engine cimport Index, ceil_div
from cnn_ext.vectors.simd cimport LANES, claim, fetch, load, opaque, real, store, vec

cdef enum:
    FAR_REALS = 16384  # a matrix this large is unlikely to be in the nearer caches


cdef inline void transpose_square(const real* source, Index source_step, real* target,
                                  Index target_step, Index loads, Index stores) noexcept nogil:
    cdef vec rows[LANES]
    cdef int i
    for i in range(LANES):
        rows[i] = load(source)
        source = opaque(source + (source_step if i + 1 < loads else 0))
    swap_runs(rows, 1)
    swap_runs(rows, 2)
    swap_runs(rows, 4)
    swap_runs(rows, 8)
    for i in range(LANES):
        if i < stores:
            store(target, rows[i])
            target = opaque(target + target_step)


cdef inline void look_ahead(const real* source, Index source_step, real* target, Index target_step,
                            bint down) noexcept nogil:
    """Ask for this square of the next patch. The processor cannot follow so many rows itself."""
    cdef int _
    source += 8 * LANES * (source_step if down else 1)
    target += 8 * LANES * (1 if down else target_step)
    for _ in range(LANES):
        fetch(source)
        claim(target)
        source, target = opaque(source + source_step), opaque(target + target_step)


cdef void transpose(const real* source, Index source_step, real* target, Index target_step,
                    Index rows, Index columns) noexcept nogil:
    """target[j][i] = source[i][j], in whole vectors. Edge squares overlap."""
    cdef Index down = ceil_div(rows, LANES), across = ceil_div(columns, LANES)
    cdef Index first_row, first_column, a, b, i, j
    # Patches of 8 by 8 squares use up whole cache lines on both sides.
    for first_row in range(0, down, 8):
        for first_column in range(0, across, 8):
            for a in range(first_row, min(first_row + 8, down)):
                i = max(min(a * LANES, rows - LANES), 0)
                for b in range(first_column, min(first_column + 8, across)):
                    j = max(min(b * LANES, columns - LANES), 0)
                    if rows * columns >= FAR_REALS:
                        look_ahead(source + i * source_step + j, source_step,
                                   target + j * target_step + i, target_step, rows > columns)
                    if min(rows, columns) >= LANES:
                        transpose_square(source + i * source_step + j, source_step,
                                         target + j * target_step + i, target_step, LANES, LANES)
                    else:
                        transpose_square(source + i * source_step + j, source_step,
                                         target + j * target_step + i, target_step, rows, columns)


cdef void move(Grid source, Grid target, Index rows, Index columns) noexcept nogil:
    """Copy a matrix between any two layouts, touching nothing outside it but a roomy padding."""
    cdef Index i, j
    cdef bint square = rows >= LANES and (columns >= LANES or source.roomy or target.roomy)
    if source.j_step == 1 and target.j_step == 1 and columns > 1:
        copy_rows(source.data, source.i_step, target.data, target.i_step, rows, columns)
    elif source.i_step == 1 and target.i_step == 1 and rows > 1:
        move(grid(source.data, source.j_step, 1), grid(target.data, target.j_step, 1),
             columns, rows)
    elif square and source.j_step == 1 and target.i_step == 1:
        transpose(source.data, source.i_step, target.data, target.j_step, rows, columns)
    elif square and source.i_step == 1 and target.j_step == 1:
        transpose(source.data, source.j_step, target.data, target.i_step, columns, rows)
    elif columns == 3 and source.i_step == 1 and target.i_step == 3 and target.j_step == 1:
        for i in range(rows):  # colour images; the compiler vectorises this case
            for j in range(3):
                target.data[3 * i + j] = source.data[i + j * source.j_step]
    elif rows > columns:
        move(grid(source.data, source.j_step, source.i_step),
             grid(target.data, target.j_step, target.i_step), columns, rows)
    else:
        for i in range(rows):
            for j in range(columns):
                target.data[i * target.i_step + j * target.j_step] = (
                    source.data[i * source.i_step + j * source.j_step])
