# The interface for other Cython extensions: `from cnn_ext.prepared cimport Prepared`.
# Make one with `cnn.prepare(layer, input_shape)`. See docs/embedding.md.

from cpython.pythread cimport PyThread_type_lock


cdef class Prepared:
    cdef readonly Py_ssize_t input_size, output_size  # the values in one sample
    cdef readonly tuple input_shape, output_shape

    # x holds samples * input_size values in C order (NCHW), and y has room for
    # samples * output_size. They must not overlap. Pixels are divided by 255.
    cdef void run(self, const float* x, float* y, Py_ssize_t samples) noexcept nogil
    cdef void run_pixels(self, const unsigned char* x, float* y, Py_ssize_t samples) noexcept nogil

    # Private.
    cdef object _program
    cdef Py_ssize_t _steps[2][4]
    cdef PyThread_type_lock _lock
    cdef object __weakref__
