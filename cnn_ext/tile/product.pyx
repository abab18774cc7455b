# Cuts a Product (see tile.pxd) into panels of register tiles.

from libc.string cimport memcpy, memset

from cnn_ext.engine cimport Index, Job, Op
from cnn_ext.tile.tile cimport PANEL, TALLEST, Product, tile_column
from cnn_ext.vectors.simd cimport LANES, TILE_VECTORS, lane, load, real, splat, store, vec, vfma

import numpy as np

cdef enum:
    GATHERED_REALS = 4096  # half of a level-1 cache
    GATHER_FROM_ROWS = 24

lanes = LANES


cdef const Index[::1] offsets(Index count, Index step):
    """An offset table with even steps."""
    return np.arange(max(count, 1), dtype=np.intp) * step


cdef void multiply_panels(const Product* product) noexcept nogil:
    cdef Index left = product.columns, width, m
    if product.depth == 0:  # dx of pixels that no tap reaches, with no bias or earlier sum
        for m in range(product.rows):
            memset(product.c + product.c_rows[m], 0, left * sizeof(real))
        return
    cdef Product p = product[0]
    while left > 0:
        width = min(left // LANES, <Index>TILE_VECTORS)
        if width == 0:
            multiply_ragged(&p, left)
            return
        if p.b_step > PANEL and p.rows >= GATHER_FROM_ROWS:
            multiply_gathered(&p, width)
        else:
            multiply_panel(&p, width)
        left -= width * LANES
        p.b += p.b_panel if width == TILE_VECTORS else width * LANES
        p.c += width * LANES
        if p.bias:
            p.bias += width * LANES


cdef void multiply_panel(const Product* p, Index width) noexcept nogil:
    cdef bint in_runs = p.in_runs and p.b_step == width * LANES and not p.accumulate
    if width == 1:
        tile_column(p, 1, False)
    elif width == 2 or TILE_VECTORS == 2:
        if in_runs:
            tile_column(p, 2, True)
        else:
            tile_column(p, 2, False)
    elif width == 3:
        tile_column(p, 3, False)
    elif in_runs:
        tile_column(p, 4, True)
    else:
        tile_column(p, 4, False)


cdef void multiply_gathered(const Product* product, Index width) noexcept nogil:
    """Copy a strided panel of B together first: rows far apart evict each other from cache."""
    cdef real room[GATHERED_REALS + 16]
    cdef real* gathered = <real*>((<size_t>room + 63) & ~<size_t>63)  # on a cache line
    cdef Product p = product[0]
    cdef Index done = 0, k, n
    p.b, p.b_step = gathered, width * LANES
    while done < product.depth:
        p.depth = min(product.depth - done, <Index>(GATHERED_REALS // PANEL))
        for k in range(p.depth):
            for n in range(TILE_VECTORS):
                if n < width:
                    store(gathered + k * p.b_step + n * LANES,
                          load(product.b + (done + k) * product.b_step + n * LANES))
        p.a_steps = product.a_steps + done
        done += p.depth
        p.rectify = product.rectify and done == product.depth
        p.bias = product.bias if done == product.depth else NULL
        multiply_panel(&p, width)
        p.accumulate = True


cdef void multiply_ragged(const Product* product, Index columns) noexcept nogil:
    """Fewer columns than a vector holds: compute aside, and copy only those."""
    cdef real aside[TALLEST * LANES]
    cdef Index aside_rows[TALLEST]
    cdef Product p = product[0]
    cdef Index done = 0, m
    memset(aside, 0, sizeof(aside))
    for m in range(TALLEST):
        aside_rows[m] = m * LANES
    p.c, p.c_rows = aside, aside_rows
    while done < product.rows:
        p.rows, p.a_rows = min(product.rows - done, <Index>TALLEST), product.a_rows + done
        if p.accumulate:
            for m in range(p.rows):
                memcpy(aside + m * LANES, product.c + product.c_rows[done + m],
                       columns * sizeof(real))
        multiply_panel(&p, 1)
        for m in range(p.rows):
            memcpy(product.c + product.c_rows[done + m], aside + m * LANES, columns * sizeof(real))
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
