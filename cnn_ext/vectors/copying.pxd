# Copies of a matrix between any two layouts.

from cnn_ext.engine cimport Index
from cnn_ext.vectors.simd cimport LANES, interleave, load, opaque, real, store, vec

# Where a matrix lies: element (i, j) is at data[i * i_step + j * j_step].
cdef struct Grid:
    real* data
    Index i_step, j_step
    bint roomy  # each row has a whole vector to itself, even if it is shorter


cdef inline Grid grid(const real* data, Index i_step, Index j_step) noexcept nogil:
    cdef Grid result
    result.data, result.i_step, result.j_step = <real*>data, i_step, j_step
    result.roomy = False
    return result


cdef inline Grid roomy_grid(real* data, Index step) noexcept nogil:
    """Pixels that are `step` apart, with their channels in whole vectors if there is room."""
    cdef Grid result = grid(data, step, 1)
    result.roomy = step >= LANES
    return result


cdef inline void copy_rows(const real* source, Index source_step, real* target, Index target_step,
                           Index rows, Index columns) noexcept nogil:
    """On Zen 3, memcpy is several times as slow for some distances between the two."""
    cdef Index _, v
    if source_step == columns and target_step == columns:
        rows, columns = 1, rows * columns
    for _ in range(rows):
        if columns < LANES:
            for v in range(columns):
                opaque(target + v)[0] = source[v]
        else:
            for v in range((columns - 1) // LANES):
                store(opaque(target + v * LANES), load(source + v * LANES))
            store(target + columns - LANES, load(source + columns - LANES))
        source += source_step
        target += target_step


cdef inline void swap_runs(vec* rows, int run) noexcept nogil:
    """One round of transposing a square. The rounds may come in any order."""
    cdef vec even
    cdef int i
    for i in range(LANES):
        if run < LANES and not i & run:
            even = interleave(rows[i], rows[i + run], run, 0)
            rows[i + run] = interleave(rows[i], rows[i + run], run, 1)
            rows[i] = even


cdef void move(Grid source, Grid target, Index rows, Index columns) noexcept nogil
