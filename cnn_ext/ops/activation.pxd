from cnn_ext.engine cimport Index
from cnn_ext.vectors.simd cimport real


cdef real softmax_row(const real* x, real* y, Index count, real* largest) noexcept nogil
