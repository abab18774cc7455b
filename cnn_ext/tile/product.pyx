# Cuts a Product (see tile.pxd) into panels of register tiles.

from libc.string cimport memcpy, memset

from cnn_ext.engine cimport Index, Job, Op, ceil_div
from cnn_ext.tile.tile cimport PANEL, RUN_STEPS, TALLEST, Product, Range, finished, tile_column
from cnn_ext.vectors.bfloat16 cimport PAIRS_ARE_EMULATED, pairs_are_faster, pairs_are_native
from cnn_ext.vectors.simd cimport (
    LANES, TILE_VECTORS, fetch, lane, load, real, splat, store, vec, vfma,
)

import numpy as np

cdef enum:
    GATHERED_REALS = 4096  # half of a level-1 cache

lanes = LANES
panel_columns = PANEL


cpdef str bfloat16_support():
    """How these kernels multiply in bfloat16 on this CPU."""
    if PAIRS_ARE_EMULATED:
        return "emulated"
    return "faster" if pairs_are_faster() else "native" if pairs_are_native() else "missing"


cdef const Index[::1] offsets(Index count, Index step):
    """An offset table with even steps."""
    return np.arange(max(count, 1), dtype=np.intp) * step


cdef void multiply_panels(const Product* product) noexcept nogil:
    cdef Product p = product[0]
    cdef bint shallow = 0 < p.depth <= DEEPEST and not gathers(product)
    cdef Index width
    if not p.far_b and p.columns > PANEL:
        p.wanted.size //= ceil_div(p.columns, PANEL)
    while p.columns >= LANES:
        width = min(p.columns // LANES, <Index>TILE_VECTORS)
        if p.columns // LANES == 3 and not gathers(product):  # one vector alone would be slow
            width = 3
        if p.depth == 0:  # then it only stores, which is quickest in the order of memory
            width = p.columns // LANES
        if p.far_b:
            p.wanted = (Range(p.b + p.b_panel, p.depth * p.b_step) if p.columns > width * LANES
                        else product.wanted)
        if shallow:
            multiply_panel(&p, width)
        else:
            multiply_in_depths(&p, width)
        p.wanted.start += p.wanted.size
        pass_columns(&p, width)
    if p.columns > 0:
        multiply_ragged(&p, p.columns)


cdef void multiply_panel(const Product* p, Index width) noexcept nogil:
    if p.bfloat16:
        with_width(p, width, True)
    else:
        with_width(p, width, False)


cdef inline void with_width(const Product* p, Index width, bint bfloat16) noexcept nogil:
    cdef bint in_runs = (p.in_runs and p.b_step == width * LANES
                         and not (bfloat16 and PAIRS_ARE_EMULATED))
    if width == 1:
        tile_column(p, 1, False, bfloat16)
    elif width == 3:
        tile_column(p, 3, False, bfloat16)
    elif width == 2 or TILE_VECTORS == 2:
        if in_runs:
            tile_column(p, 2, True, bfloat16)
        else:
            tile_column(p, 2, False, bfloat16)
    elif in_runs:
        tile_column(p, 4, True, bfloat16)
    else:
        tile_column(p, 4, False, bfloat16)


cdef void multiply_in_depths(const Product* product, Index width) noexcept nogil:
    """One panel, in as many rows of B at a time as stay in cache.

    The addend comes last, unless it is C, which the first rows overwrite.
    """
    cdef real room[GATHERED_REALS + 16]
    cdef real* gathered = first_line(room)
    cdef bint gather = gathers(product), in_place = product.finish.addend == product.c, last
    cdef Product p = product[0]
    cdef Index done = 0, most = GATHERED_REALS // PANEL if gather else <Index>DEEPEST, k, n
    if p.depth == 0:
        finish_zeros(product, width)
    elif not gather:
        most = ceil_div(ceil_div(p.depth, ceil_div(p.depth, most)), RUN_STEPS) * RUN_STEPS
    while done < product.depth:
        p.depth, p.a_steps = min(product.depth - done, most), product.a_steps + done
        p.b = product.b + done * product.b_step
        if gather:
            for k in range(p.depth):
                for n in range(TILE_VECTORS):
                    if n < width:
                        fetch(p.b + k * product.b_step + PANEL + n * LANES)
                        store(gathered + (k * width + n) * LANES,
                              load(p.b + k * product.b_step + n * LANES))
            p.b, p.b_step = gathered, width * LANES
        done += p.depth
        last = done == product.depth
        p.finish.clamps = product.finish.clamps and last
        p.finish.addend = product.finish.addend if (done == p.depth if in_place else last) else NULL
        if p.far_b:
            p.wanted.start = product.wanted.start if last else product.b + done * product.b_step
            p.wanted.size = min(product.wanted.size, most * p.b_step)
        multiply_panel(&p, width)
        p.accumulate, p.far = True, p.far and product.finish.addend != NULL and not in_place


cdef void finish_zeros(const Product* p, Index width) noexcept nogil:
    """For pixels that no tap reaches."""
    cdef Index m, n, i
    for m in range(p.rows):
        for n in range(width):
            i = p.c_rows[m] + n * LANES
            store(p.c + i, finished(
                &p.finish, load(p.finish.bias + n * LANES) if p.finish.bias else splat(0), i))


cdef void multiply_ragged(const Product* product, Index columns) noexcept nogil:
    """Fewer columns than a vector holds: compute aside, and copy only those."""
    cdef real aside[2 * TALLEST * LANES]
    cdef real* addend = aside + TALLEST * LANES
    cdef Index aside_rows[TALLEST]
    cdef Product p = product[0]
    cdef Index done = 0, size = columns * sizeof(real), m
    memset(aside, 0, sizeof(aside))
    for m in range(TALLEST):
        aside_rows[m] = m * LANES
    p.c, p.c_rows, p.far = aside, aside_rows, False
    p.finish.addend = addend if product.finish.addend else NULL
    while done < product.rows:
        p.rows, p.a_rows = min(product.rows - done, <Index>TALLEST), product.a_rows + done
        for m in range(p.rows if p.finish.addend else 0):
            memcpy(addend + m * LANES, product.finish.addend + product.c_rows[done + m], size)
        multiply_in_depths(&p, 1)
        for m in range(p.rows):
            memcpy(product.c + product.c_rows[done + m], aside + m * LANES, size)
        done += p.rows


cdef class FmaPeak(Op):
    """Nothing but independent FMAs in registers: the ceiling that kernels are measured against."""

    cdef Index rounds
    cdef real result

    def __init__(self, Index rounds, Index threads):
        self.rounds, self.max_parts, self.whole = rounds, threads, True
        self.cost = 6.0 * rounds * threads
        self.flops = 2.0 * 12 * LANES * rounds * threads

    cdef void run(self, const Job* job) noexcept nogil:
        cdef vec sums[12]
        cdef vec factor = splat(<real>job.part / self.rounds)
        cdef Index _, i
        for i in range(12):
            sums[i] = splat(<real>(i + job.count))
        for _ in range(self.rounds * self.max_parts // job.parts):
            for i in range(12):
                sums[i] = vfma(sums[i], factor, factor)
        for i in range(1, 12):
            sums[0] = sums[0] + sums[i]
        self.result = lane(sums[0], 0)
