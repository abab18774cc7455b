# A Product (see tile.pxd) that skips the zeros of A. After a ReLU, half of A or more is zero.
#
# No two rows have the same zeros, so the tile is a single wide row, and each FMA loads its own
# vector of B. The level-1 cache can keep up with that, and so holds a slab of B while all the rows
# pass. A bit mask for each row says which of the slab's steps it takes.
#
# The sums keep their order, and so their bits, but for the sign of a zero. Whether to skip is thus
# decided anew for each product, from a sample of A. Zero times an infinity is NaN, so such a B goes
# to the dense tile.

from libc.math cimport isfinite
from libc.stdint cimport uint32_t, uint64_t

from cnn_ext.engine cimport Span, ceil_div, share
from cnn_ext.tile.product cimport DEEPEST, first_line, multiply, pass_columns
from cnn_ext.tile.tile cimport LINE, PANEL, Range, finished
from cnn_ext.vectors.bfloat16 cimport dot_pairs_into
from cnn_ext.vectors.copying cimport copy_rows
from cnn_ext.vectors.simd cimport (
    TILE_VECTORS, claim, fetch, load, mask, opaque, real, real_bits, splat, store, store_bits,
    sum_lanes, vec, vfma,
)

from cnn_ext import engine


cdef extern from "cnn_ext/vectors/lanes.h" nogil:
    uint64_t nonzero_lanes(vec value)
    mask mark_nonzero(mask bits, vec value, uint32_t bit)
    int lowest_bit "__builtin_ctzll"(uint64_t bits)
    int count_bits "__builtin_popcountll"(uint64_t bits)

cdef enum:
    SLAB_REALS = 6144  # three quarters of a level-1 cache
    MOST_STEPS = 64  # of a slab: the bits of a mask
    SUMS_REALS = 12800  # of the rows that pass a slab
    LEAST_WIDTH = 3
    SAMPLES = 16  # vectors of A, from which its density is guessed

# Some steps of some columns of B, and what the rows that pass it share.
cdef struct Slab:
    const Product* p
    Index first, steps, width
    const real* b
    Index b_step, b_panel
    bint finite  # B is known to be
    const real* next_b  # the steps of the next slab that are yet to be fetched,
    Index next_steps, fetched_steps  # and how many each row fetches
    Range wanted
    Index fetched_lines  # of `wanted`, by each row

# A row of A within a slab.
cdef struct Row:
    const real* values
    uint64_t nonzero

# Some rows. Where they are neighbours, `copy` has a vector of them for each step, from lane
# `spare` on, and `nonzero` has their masks in two halves.
cdef struct Rows:
    Index first, count, spare
    real* copy
    real_bits nonzero[2][LANES]

cdef int FMAS_IN_A_CYCLE = 1 if LANES == 16 and engine.splits_avx512 else 2


cdef void multiply_skipping_zeros(const Product* product) noexcept nogil:
    """A's vectors lie `along` its steps, or else its rows."""
    cdef Product p = product[0]
    cdef bint along = neighbours(p.a_steps, min(p.depth, <Index>LANES)) == LANES
    cdef double density = sampled_density(&p, along) if can_skip(&p, along) else 1
    cdef Index width = columns_at_once(p.columns) // LANES
    cdef Range wanted = p.wanted
    while repays_skipping(&p, along, density, width):
        p.wanted.size = wanted.size * width // (p.columns // LANES)
        if not multiply_columns(&p, width, along):
            break
        p.wanted = wanted = Range(wanted.start + p.wanted.size, wanted.size - p.wanted.size)
        pass_columns(&p, width)
        width = columns_at_once(p.columns) // LANES
    multiply(&p)


cdef inline Index neighbours(const Index* offsets, Index most) noexcept nogil:
    """How many of the offsets follow on from the first. After a jump, they never rejoin it."""
    while most > 1 and offsets[most - 1] - offsets[0] != most - 1:
        most -= 1
    return most


cdef inline Index steps_at_once(Index width) noexcept nogil:
    return min(SLAB_REALS // (width * LANES) // LANES * LANES, <Index>MOST_STEPS)


cdef inline bint can_skip(const Product* p, bint along) noexcept nogil:
    return (p.columns >= LEAST_WIDTH * LANES and p.rows >= LANES and p.depth >= LANES
            and (along or neighbours(p.a_rows, LANES) == LANES)
            and (p.finish.addend != p.c or p.depth <= DEEPEST))  # else the order would differ


cdef double sampled_density(const Product* p, bint along) noexcept nogil:
    cdef Index nonzero = 0, i, m, k
    for i in range(SAMPLES):
        m = (p.rows - (1 if along else LANES)) * i // SAMPLES
        k = (p.depth - (LANES if along else 1)) * (7 * i % SAMPLES) // SAMPLES
        nonzero += count_bits(nonzero_lanes(load(p.a + p.a_rows[m] + p.a_steps[k])))
    return <double>nonzero / (SAMPLES * LANES)


cdef inline bint repays_skipping(const Product* p, bint along, double density,
                                 Index width) noexcept nogil:
    """Counts in FMAs, for one step of one row. A narrow row waits for its last sums.

    The margin is for a core whose level-1 cache is shared with another thread.
    """
    if width < LEAST_WIDTH or density > 0.8:
        return False
    cdef Index steps = min(steps_at_once(width), p.depth)
    if along:
        steps = neighbours(p.a_steps, steps)
    return (density * max(width + 1.3, 4.5 * FMAS_IN_A_CYCLE)
            + FMAS_IN_A_CYCLE * (28 + 3.0 * width) / steps < 0.88 * width)


cdef bint multiply_columns(const Product* p, Index width, bint along) noexcept nogil:
    """False if B is not finite. C is then as it was."""
    cdef real room[SUMS_REALS + SLAB_REALS + LINE]
    cdef real* sums = first_line(room)
    cdef real* gathered = sums + SUMS_REALS
    cdef Index blocks = ceil_div(p.rows, SUMS_REALS // (width * LANES)), block
    cdef Index most = steps_at_once(width), slabs = ceil_div(p.depth, most)
    cdef bint gathers = p.b_step > PANEL
    cdef Span rows
    cdef Slab s
    s.p, s.width, s.wanted = p, width, Range(p.wanted.start, 0 if p.far_b else p.wanted.size)
    s.fetched_lines = min(ceil_div(s.wanted.size, LINE * p.rows * slabs), width)
    if not along:
        most = ceil_div(p.depth, slabs)
    for block in range(blocks):
        rows, s.first = share(p.rows, block, blocks), 0
        while s.first < p.depth:
            s.steps = min(most, p.depth - s.first)
            if along:
                s.steps = neighbours(p.a_steps + s.first, s.steps)
            s.b, s.b_step, s.b_panel = p.b + s.first * p.b_step, p.b_step, p.b_panel
            s.next_b = s.b + s.steps * p.b_step
            if s.first + s.steps == p.depth:
                s.next_b = p.b + (block == blocks - 1) * ceil_div(width, TILE_VECTORS) * p.b_panel
            s.next_steps = most if p.far_b or gathers else 0
            s.fetched_steps = ceil_div(most, rows.stop - rows.start)
            if gathers:  # steps that lie far apart would evict each other
                copy_rows(s.b, p.b_step, gathered, width * LANES, s.steps, width * LANES)
                s.b, s.b_step, s.b_panel = gathered, width * LANES, PANEL
            s.finite = block > 0
            if not pass_slab(&s, rows, sums, along):
                return False
            s.first += s.steps
    return True


cdef bint pass_slab(Slab* s, Span rows, real* sums, bint along) noexcept nogil:
    cdef vec copy[MOST_STEPS]
    cdef Rows r
    r.first, r.copy = rows.start, NULL if along else <real*>copy
    while r.first < rows.stop:
        r.count = rows.stop - r.first
        if not along:
            take_neighbours(s, &r)
        if s.p.bfloat16:
            with_width(s, &r, sums, True)
        else:
            with_width(s, &r, sums, False)
        if not s.finite:
            return False
        r.first, sums = r.first + r.count, sums + r.count * s.width * LANES
    return True


cdef inline void take_neighbours(const Slab* s, Rows* r) noexcept nogil:
    """Keeps the rows that share a vector. In the copy, their steps do not evict each other."""
    cdef const Index* steps = s.p.a_steps + s.first
    cdef real* copy = r.copy
    cdef Index half, k
    cdef const real* a
    cdef mask bits
    cdef vec values
    r.count = neighbours(s.p.a_rows + r.first, min(r.count, <Index>LANES))
    r.spare = min(LANES - r.count, r.first)
    a = s.p.a + s.p.a_rows[r.first] - r.spare
    for half in range(2):
        bits = <mask>splat(0)
        for k in range(32 * half, min(32 * half + 32, s.steps)):
            values = load(a + steps[k])
            store(copy + k * LANES, values)
            bits = mark_nonzero(bits, values, <uint32_t>1 << k % 32)
        store_bits(r.nonzero[half], bits)


cdef inline Row row_of(const Slab* s, const Rows* r, Index m) noexcept nogil:
    """A short vector reaches back, here and above, since what follows A may not be there."""
    cdef Index whole = s.steps // LANES, rest = s.steps % LANES, v
    cdef const real* later
    cdef Row row
    if r.copy:
        m += r.spare
        return Row(r.copy + m, <uint32_t>r.nonzero[0][m] | <uint64_t>r.nonzero[1][m] << 32)
    row = Row(s.p.a + s.p.a_rows[r.first + m] + s.p.a_steps[s.first], 0)
    for v in range(MOST_STEPS // LANES):
        if v == whole:
            break
        row.nonzero |= nonzero_lanes(load(row.values + v * LANES)) << v * LANES
    later = s.p.a + s.p.a_rows[r.first + min(m + 2, r.count - 1)] + s.p.a_steps[s.first]
    for v in range(MOST_STEPS // LINE):
        fetch(later + v * LINE)
    if rest:
        row.nonzero |= (nonzero_lanes(load(row.values + s.steps - LANES)) >> LANES - rest
                        << whole * LANES)
    return row


cdef inline void with_width(Slab* s, const Rows* r, real* sums, bint bfloat16) noexcept nogil:
    if s.width == 3:
        add_rows(s, r, sums, 3, bfloat16)
    elif s.width == 4:
        add_rows(s, r, sums, 4, bfloat16)
    elif s.width == 5:
        add_rows(s, r, sums, 5, bfloat16)
    elif s.width == 6:
        add_rows(s, r, sums, 6, bfloat16)
    elif s.width == 7:
        add_rows(s, r, sums, 7, bfloat16)
    elif s.width == 8:
        add_rows(s, r, sums, 8, bfloat16)
    elif s.width == 9:
        add_rows(s, r, sums, 9, bfloat16)
    elif s.width == 10:
        add_rows(s, r, sums, 10, bfloat16)
    elif s.width == 11:
        add_rows(s, r, sums, 11, bfloat16)
    else:
        add_rows(s, r, sums, 12, bfloat16)


cdef inline void add_rows(Slab* s, const Rows* r, real* sums, int width,
                          bint bfloat16) noexcept nogil:
    """Between two slabs, the rows' sums wait in `sums`."""
    cdef vec row[MOST_WIDTH]
    cdef const Product* p = s.p
    cdef bint last = s.first + s.steps == p.depth
    cdef const real* start
    cdef Index m, offset
    cdef Row a, upcoming = row_of(s, r, 0)
    cdef int n
    s.finite = s.finite or is_finite(s, width, bfloat16)
    for m in range(r.count if s.finite else 0):
        a, upcoming = upcoming, row_of(s, r, min(m + 1, r.count - 1))
        offset = p.c_rows[r.first + m]
        start = sums if s.first else p.c + offset if p.accumulate else <real*>p.finish.bias
        for n in range(width):
            row[n] = load(start + n * LANES) if start else splat(0)
        look_ahead(s, r.first + m, width, last)
        add_steps(s, a.values, LANES if r.copy else 1, a.nonzero, row, width, bfloat16)
        for n in range(width):
            if last:
                store(p.c + offset + n * LANES, finished(&p.finish, row[n], offset + n * LANES))
            else:
                store(sums + n * LANES, row[n])
        sums += width * LANES


cdef inline bint is_finite(const Slab* s, int width, bint bfloat16) noexcept nogil:
    """Multiplies the slab by zeros, which also brings it into the cache."""
    cdef vec row[MOST_WIDTH]
    cdef real zero = 0
    cdef int n
    for n in range(width):
        row[n] = splat(0)
    add_steps(s, &zero, 0, ~<uint64_t>0 >> 64 - s.steps, row, width, bfloat16)
    for n in range(1, width):
        row[0] = row[0] + row[n]
    return isfinite(sum_lanes(row[0]))


cdef inline void add_steps(const Slab* s, const real* values, Index spacing, uint64_t nonzero,
                           vec* row, int width, bint bfloat16) noexcept nogil:
    cdef const real* b
    cdef Index k
    cdef vec a
    cdef int n
    while nonzero:
        k, nonzero = lowest_bit(nonzero), nonzero & (nonzero - 1)
        a, b = splat(values[k * spacing]), s.b + k * s.b_step
        for n in range(width):
            if n and n % TILE_VECTORS == 0:
                b = opaque(b + s.b_panel)
            if bfloat16:
                row[n] = dot_pairs_into(a, load(b + n % TILE_VECTORS * LANES), row[n])
            else:
                row[n] = vfma(a, load(b + n % TILE_VECTORS * LANES), row[n])


cdef inline void look_ahead(Slab* s, Index row, int width, bint last) noexcept nogil:
    cdef const Product* p = s.p
    cdef Index _, offset
    cdef int n
    for _ in range(min(s.fetched_steps, s.next_steps)):
        for n in range(ceil_div(width * LANES, LINE)):
            fetch(s.next_b + n * LINE // PANEL * p.b_panel + n * LINE % PANEL)
        s.next_b, s.next_steps = s.next_b + p.b_step, s.next_steps - 1
    for _ in range(s.fetched_lines if s.wanted.size > 0 else 0):
        fetch(s.wanted.start)
        s.wanted = Range(s.wanted.start + LINE, s.wanted.size - LINE)
    if last and p.far:
        offset = p.c_rows[min(row + 2, p.rows - 1)]
        for n in range(ceil_div(width * LANES, LINE)):
            claim(p.c + offset + n * LINE)
            if p.finish.addend:
                fetch(p.finish.addend + offset + n * LINE)
