# The matrix product that tile.pxd describes.

from libc.string cimport memset

from cnn_ext.engine cimport Index, ceil_div
from cnn_ext.tile.tile cimport PANEL, Product
from cnn_ext.vectors.simd cimport LANES, real, whole_vectors

cdef enum:
    DEEPEST = 512  # rows of a panel of B, which with the next must fit the level-2 cache
    GATHER_FROM_ROWS = 24

cdef const Index[::1] offsets(Index count, Index step)
cdef void multiply_panel(const Product* p, Index width) noexcept nogil
cdef void multiply_panels(const Product* product) noexcept nogil


cdef inline real* first_line(real* room) noexcept nogil:
    """The first cache line to start in `room`, which must be a LINE longer than is needed."""
    return <real*>((<size_t>room + 63) & ~<size_t>63)


cdef inline Product empty_product() noexcept nogil:
    cdef Product p
    memset(&p, 0, sizeof(p))
    p.b_panel = PANEL
    return p


cdef inline bint gathers(const Product* p) noexcept nogil:
    """Rows of B that lie far apart would evict each other, and so are copied together first.

    A shallow B whose step is no large power of two stays in cache, and only many rows repay it.
    """
    cdef bint stays = p.depth <= 128 and p.b_step % 128 != 0
    return p.b_step > PANEL and p.rows >= (64 if stays else GATHER_FROM_ROWS)


cdef inline void multiply(const Product* p) noexcept nogil:
    if (0 < p.depth <= DEEPEST and 0 < p.columns <= PANEL and p.columns % LANES == 0
            and p.b_step <= PANEL):
        multiply_panel(p, p.columns // LANES)  # Winograd's products are many and can be tiny
    else:
        multiply_panels(p)


cdef inline void pass_columns(Product* p, Index vectors) noexcept nogil:
    """Leaves the product of the columns after those."""
    cdef Index columns = vectors * LANES
    p.b += columns // PANEL * p.b_panel + columns % PANEL
    p.c, p.columns = p.c + columns, p.columns - columns
    if p.finish.bias:
        p.finish.bias += columns
    if p.finish.addend:
        p.finish.addend += columns


cdef inline Index panel_step(Index columns) noexcept nogil:
    return min(whole_vectors(columns), <Index>PANEL)


cdef inline Index packed_size(Index depth, Index columns) noexcept nogil:
    return ceil_div(columns, PANEL) * depth * panel_step(columns)
