"""Runs a cnn model from Cython, on this module's own buffers and without the GIL.

    cythonize -i examples/cython_caller.pyx

    prepared = cnn.prepare(cnn.load("digits.safetensors"))
    scores = cython_caller.scan(prepared, page)  # page: a grey uint8 image of any size
"""

import numpy as np

from libc.string cimport memcpy

from cnn_ext.prepared cimport Prepared


def outputs(Prepared model not None, const float[:, ::1] x not None):
    """The model's outputs for a batch with one sample in each row."""
    if x.shape[1] != model.input_size:
        raise ValueError(f"a row must hold {model.input_size} values, not {x.shape[1]}")
    cdef float[:, ::1] y = np.empty((x.shape[0], model.output_size), np.float32)
    if x.shape[0]:
        with nogil:
            model.run(&x[0, 0], &y[0, 0], x.shape[0])
    return np.asarray(y)


def scan(Prepared model not None, const unsigned char[:, ::1] page not None):
    """The model's outputs for a window at every position on a grey page: [top][left][output]."""
    cdef Py_ssize_t channels, height, width, top, left, row
    channels, height, width = model.input_shape
    cdef Py_ssize_t down = page.shape[0] - height + 1, across = page.shape[1] - width + 1
    if channels != 1 or down < 1 or across < 1:
        raise ValueError(f"the model's input {model.input_shape} is no window of this page")
    cdef unsigned char[:, :, ::1] windows = np.empty((across, height, width), np.uint8)
    cdef float[:, :, ::1] scores = np.empty((down, across, model.output_size), np.float32)
    with nogil:
        for top in range(down):
            for left in range(across):
                for row in range(height):
                    memcpy(&windows[left, row, 0], &page[top + row, left], width)
            model.run_pixels(&windows[0, 0, 0], &scores[top, 0, 0], across)
    return np.asarray(scores)
