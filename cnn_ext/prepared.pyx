"""A finished inference program behind a C interface, for other extensions."""

import math
import os
import weakref

from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)

from cnn_ext.engine cimport Index, Port, Program, team_size

cdef object living = weakref.WeakSet()


cdef class Prepared:
    """A layer or model with its own copy of the weights. `cnn.prepare` makes one."""

    def __cinit__(self, Program program not None, tuple input_shape, tuple output_shape):
        self._program, self.input_shape, self.output_shape = program, input_shape, output_shape
        self.input_size, self.output_size = math.prod(input_shape), math.prod(output_shape)
        for port, shape in enumerate((input_shape, output_shape)):
            self._steps[port] = [math.prod(shape), math.prod(shape[1:]), math.prod(shape[2:]), 1]
        renew_lock(self)
        living.add(self)

    def __dealloc__(self):
        if self._lock:
            PyThread_free_lock(self._lock)

    cdef void run(self, const float* x, float* y, Py_ssize_t samples) noexcept nogil:
        run_in_chunks(self, <char*>x, False, y, samples)

    cdef void run_pixels(self, const unsigned char* x, float* y, Py_ssize_t samples) noexcept nogil:
        run_in_chunks(self, <char*>x, True, y, samples)


cdef void run_in_chunks(Prepared self, char* x, bint pixels, float* y,
                        Index samples) noexcept nogil:
    cdef Port ports[2]
    cdef Index first = 0, count, item_size = 1 if pixels else sizeof(float)
    ports[0].pixels, ports[0].steps = pixels, self._steps[0]
    ports[1].pixels, ports[1].steps = False, self._steps[1]
    ports[0].single = ports[1].single = False
    while first < samples:
        count = min(samples - first, (<Program>self._program).capacity)
        ports[0].data = x + first * self.input_size * item_size
        ports[1].data = <char*>(y + first * self.output_size)
        PyThread_acquire_lock(self._lock, WAIT_LOCK)  # the program has one set of buffers
        (<Program>self._program).attach(ports)
        (<Program>self._program).execute((<Program>self._program).stages,
                                         (<Program>self._program).stage_count, ports, count,
                                         team_size())
        PyThread_release_lock(self._lock)
        first += count


cdef int renew_lock(Prepared prepared) except -1:
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if not lock:
        raise MemoryError
    prepared._lock = lock
    return 0


def _after_fork():
    # A thread that held a lock at the fork is not there to release it.
    for prepared in living:
        renew_lock(prepared)


os.register_at_fork(after_in_child=_after_fork)
