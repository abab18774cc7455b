from cnn_ext.engine cimport Index
from cnn_ext.tile.tile cimport Product
from cnn_ext.vectors.simd cimport LANES

cdef enum:
    USUAL_WIDTH = 8  # vectors of a row of C that stay in registers
    MOST_WIDTH = 12

cdef void multiply_skipping_zeros(const Product* product) noexcept nogil


cdef inline Index columns_at_once(Index left) noexcept nogil:
    return left if left <= MOST_WIDTH * LANES else USUAL_WIDTH * LANES
