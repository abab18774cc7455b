"""Runs a planned list of operations on a team of threads, without the GIL."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cython.parallel cimport prange
from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "host.h" nogil:
    bint HAS_OPENMP
    const char* BUILD_FLAGS "CNN_BUILD_FLAGS"
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_num_threads()
    int sched_yield()
    void spin_once()
    bint cpu_splits_avx512()
    bint cpu_has_avx2()
    bint cpu_has_avx512()
    uint64_t enter_kernel_mode()
    void restore_mode(uint64_t mode)

cdef extern from * nogil:
    int __ATOMIC_RELAXED, __ATOMIC_ACQUIRE, __ATOMIC_RELEASE
    Index __atomic_load_n(Index* counter, int order)
    Index __atomic_add_fetch(Index* counter, Index amount, int order)

cdef enum:
    CYCLES_BETWEEN_SIGNALS = 500_000_000
    EAGER_SPINS = 4096  # about 0.1 ms
    SHORT_CYCLES = 1_000_000  # a longer program is not tried alone
    TRIAL_RUNS = 4  # on a team, and then alone
    TRIAL_PERIOD = 512

openmp = HAS_OPENMP
splits_avx512 = cpu_splits_avx512()
build_flags = BUILD_FLAGS.decode()

cdef int thread_limit = 1
cdef int untouched_openmp_limit = 0
cdef double STALL_SECONDS = 1e-3, serial_until = 0, patience = 0.25


def cpu_supports(str name):
    return {"baseline": True, "avx2": cpu_has_avx2(), "avx512": cpu_has_avx512()}[name]


def address(array):
    """As `array.ctypes.data`, which takes a tenth of a small layer's call."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef size_t start = <size_t>view.buf
    PyBuffer_Release(&view)
    return start


def count_cpus():
    """Those that this process may run on."""
    return omp_get_num_procs()


def set_threads(int limit, int openmp_default):
    global thread_limit, untouched_openmp_limit, serial_until
    thread_limit, untouched_openmp_limit, serial_until = limit, openmp_default, 0


def get_threads():
    return team_size()


cdef int team_size() noexcept nogil:
    # threadpoolctl and its like work by changing OpenMP's own limit.
    cdef int limit = omp_get_max_threads()
    if HAS_OPENMP and limit == untouched_openmp_limit:
        return thread_limit
    return min(thread_limit, limit)


cdef class Tensor:
    """`count` samples of [height][width][pitch] reals, of which `channels` in a pixel matter.

    The padding lanes may hold anything, and a vector's worth past the end may be read. A local
    tensor holds one slice of the batch for each thread instead of the whole batch. A borrowable
    one is not filled from the caller's array, or emptied into it, if that is laid out alike: the
    operations then work on the array itself, and one that reads past its end must say so.
    """

    def __init__(self, count, channels, height=1, width=1, pitch=None):
        pitch = channels if pitch is None else pitch
        if max(count, 1) * height * width * pitch >= 2**48:
            raise MemoryError(f"cannot hold {count} × {channels} × {height} × {width} values")
        self.count, self.channels, self.height, self.width = count, channels, height, width
        self.pitch, self.size = pitch, height * width * pitch

    def bind(self, unsigned char[::1] memory, Index count, Index thread_step=0):
        """Place `count` samples in `memory`; with a `thread_step`, once for each thread."""
        self.memory, self.data, self.count = memory, <char*>&memory[0], count
        self.local, self.thread_step = thread_step > 0, thread_step

    def alias(self, Tensor base not None):
        """Use the memory of `base`, which is bound and has samples of the same size."""
        self.bind(base.memory, base.count, base.thread_step)


cdef class Op:
    """A kernel bound to its tensors. The attributes tell the scheduler how it may be split.

    tensors     all that it reads or writes, sample by sample
    scratch     room for one thread's temporaries
    sums        partial sums, one set for each (group, part)
    overread    a tensor that it reads past the end of, even if that has no padding lanes
    cost        an estimate of the CPU cycles for the whole batch
    grain       the fewest samples that a job handles efficiently
    max_parts   how far the work on a group of samples can be shared out
    max_blocks  how far its weights can be shared out
    whole       it does not work sample by sample, and is split by parts alone
    """

    def __cinit__(self):
        self.label, self.tensors = "", ()
        self.grain = self.max_parts = self.max_blocks = 1

    cdef void attach(self, const Port* ports) noexcept nogil:
        """Called before each run of its program, on one thread."""
        pass

    cdef void run(self, const Job* job) noexcept nogil:
        pass


cdef class PythonOp(Op):
    """Calls `function(samples)` with the GIL, between two stages."""

    cdef readonly object function

    def __init__(self, function, tuple tensors=()):
        self.function, self.tensors, self.whole = function, tensors, True


cdef class Program:
    """Stages in order. Within a stage, each thread takes its samples through every operation."""

    def __init__(self, list stages, Index capacity, int max_threads):
        cdef Stage* stage
        cdef Index i
        self.ops = [op for planned in stages for op in planned.ops]
        self.capacity, self.max_threads = capacity, min(max_threads, MAX_PIECES)
        self.table = <void**>PyMem_Calloc(len(self.ops) + 1, sizeof(void*))
        self.stages = <Stage*>PyMem_Calloc(len(stages) + 1, sizeof(Stage))
        if not self.table or not self.stages:
            raise MemoryError
        for i, op in enumerate(self.ops):
            self.table[i] = <void*><Op?>op
        i = 0
        for planned in stages:
            stage = &self.stages[self.stage_count]
            stage.first_op, stage.stop_op = i, i + len(planned.ops)
            stage.groups, stage.parts, stage.blocks = planned.groups, planned.parts, planned.blocks
            stage.slice_size, stage.cost = planned.slice_size, planned.cost
            stage.fixed, stage.turns = planned.fixed, 1
            stage.most_pieces = stage.groups * stage.parts * stage.blocks
            stage.python = isinstance(planned.ops[0], PythonOp)
            i = stage.stop_op
            self.stage_count += 1
            self.is_short |= stage.most_pieces > 1
        self.is_short &= sum([planned.cost for planned in stages]) < SHORT_CYCLES

    def __dealloc__(self):
        PyMem_Free(self.table)
        PyMem_Free(self.stages)
        PyMem_Free(self.seconds)

    def run(self, Index samples, *arrays):
        """Run on `samples` samples. The caller vouches for the arrays' shapes and types."""
        cdef Py_buffer views[MAX_PORTS]
        cdef Port ports[MAX_PORTS]
        cdef Index held = 0, start = 0, stop
        cdef double cost
        cdef int threads = team_size()
        if not 0 < samples <= self.capacity or len(arrays) > MAX_PORTS:
            raise ValueError(f"this program takes 1 to {self.capacity} samples, not {samples}")
        try:
            for array in arrays:
                PyObject_GetBuffer(array, &views[held], PyBUF_STRIDES)
                ports[held] = port_of(&views[held])
                held += 1
            self.attach(ports)
            while start < self.stage_count:
                stop, cost = start, 0
                while stop < self.stage_count and not self.stages[stop].python:
                    cost += self.stages[stop].cost
                    if cost > CYCLES_BETWEEN_SIGNALS:
                        break
                    stop += 1
                if stop > start:
                    with nogil:
                        self.execute(&self.stages[start], stop - start, ports, samples, threads)
                elif self.stages[start].python:
                    self.ops[self.stages[start].first_op].function(samples)
                else:
                    self.run_in_turns(self.stages[start], ports, samples, threads)
                start = max(stop, start + 1)
                if start < self.stage_count:
                    PyErr_CheckSignals()
        finally:
            while held:
                held -= 1
                PyBuffer_Release(&views[held])

    def start_timing(self):
        PyMem_Free(self.seconds)
        self.seconds = <double*>PyMem_Calloc(len(self.ops) + 1, sizeof(double))

    def stop_timing(self):
        """The seconds since `start_timing` that the first thread spent on each operation."""
        seconds = [self.seconds[i] for i in range(len(self.ops))] if self.seconds else []
        PyMem_Free(self.seconds)
        self.seconds = NULL
        return seconds

    cdef void attach(self, const Port* ports) noexcept nogil:
        cdef Index i
        for i in range(self.stages[self.stage_count - 1].stop_op if self.stage_count else 0):
            (<Op>self.table[i]).attach(ports)

    cdef void execute(self, const Stage* stage, Index count, const Port* ports, Index samples,
                      int threads) noexcept nogil:
        """Run `count` stages. A short program is tried now and then on a team and alone.

        A team can be the slower where its threads have gone to sleep, or run on distant cores.
        """
        if not (self.is_short and count == self.stage_count and samples == self.capacity):
            self.run_stages(stage, count, ports, samples, threads)
            return
        cdef Index run = self.runs % TRIAL_PERIOD
        cdef bint trial = run < 2 * TRIAL_RUNS
        cdef bint alone = run >= TRIAL_RUNS if trial else self.fastest[1] < self.fastest[0]
        cdef double started = now(), seconds
        self.runs += 1
        self.run_stages(stage, count, ports, samples, 1 if alone else threads)
        seconds = now() - started
        if not trial or run % TRIAL_RUNS:  # one slow run proves nothing, but several do
            seconds = min(seconds, 1.1 * self.fastest[alone])
        self.fastest[alone] = seconds

    cdef void run_stages(self, const Stage* stage, Index count, const Port* ports, Index samples,
                         int threads) noexcept nogil:
        """One team takes them all, since starting it costs ten barriers."""
        cdef const Stage* end = stage + count
        cdef uint64_t mode = enter_kernel_mode()
        cdef Team room
        cdef Team* team = &room
        cdef Index thread
        threads = min(threads, self.max_threads)
        while stage < end:
            if threads == 1 or stage.most_pieces == 1 or now() < serial_until:
                self.work(stage, ports, samples, 0, 1, NULL)
                stage += 1
                continue
            team.stop, team.arrivals = end, 0
            for thread in range(threads):
                team.queues[0][thread].taken = team.queues[0][thread].stolen = 0
            # The team keeps its size: OpenMP ends the threads that a smaller one leaves out.
            for thread in prange(threads, num_threads=threads, schedule="static", chunksize=1):
                if thread < omp_get_num_threads():  # it may grant fewer
                    self.work_in_team(stage, end, ports, samples, thread, team)
            note_delay(team.started, now() - team.due)
            stage = team.stop
        restore_mode(mode)

    cdef int run_in_turns(self, Stage stage, const Port* ports, Index samples,
                          int threads) except -1:
        """Run a long stage a piece for each thread at a time, so that Ctrl-C answers."""
        cdef Index pieces = min(stage.groups, samples) * stage.parts * stage.blocks, turn
        stage.fixed, stage.most_pieces = True, min(threads, self.max_threads, pieces)
        stage.turns = 1 + <Index>(stage.cost / pieces / CYCLES_BETWEEN_SIGNALS)
        while stage.first_piece < pieces:
            for turn in range(stage.turns):
                PyErr_CheckSignals()
                stage.turn = turn
                with nogil:
                    self.execute(&stage, 1, ports, samples, threads)
            stage.first_piece += stage.most_pieces
        return 0

    cdef void work_in_team(self, const Stage* stage, const Stage* end, const Port* ports,
                           Index samples, Index thread, Team* team) noexcept nogil:
        """One thread's way through the stages, until `end` or until the team is held up."""
        cdef uint64_t mode = enter_kernel_mode()
        cdef Index threads = omp_get_num_threads(), passed = 0
        cdef double slowdown
        while True:
            if thread == 0:
                team.started = now()
            slowdown = self.work(stage, ports, samples, thread, threads, team.queues[passed % 2])
            if thread == 0:
                team.due = team.started + (now() - team.started) * slowdown
            stage, passed = stage + 1, passed + 1
            if stage == end:
                break
            team.queues[passed % 2][thread].taken = team.queues[passed % 2][thread].stolen = 0
            meet(&team.arrivals, passed * threads)
            if stage == team.stop:
                break
            if thread == 0 and note_delay(team.started, now() - team.due):
                team.stop = stage + 1  # the others may have started on this one
        restore_mode(mode)

    cdef double work(self, const Stage* stage, const Port* ports, Index samples, Index thread,
                     Index threads, Queue* queues) noexcept nogil:
        """Run this thread's pieces of a stage, then help slower cores with theirs.

        Returns how many times as long it would have taken alone.
        """
        cdef Index groups = min(stage.groups, samples), done = 0, pieces, piece, other
        cdef Span own
        cdef Job job
        job.ports, job.parts, job.blocks, job.thread = ports, stage.parts, stage.blocks, thread
        if not stage.fixed:  # every result has one author whatever the split
            if threads == 1 or stage.parts > 1:  # fewer pieces share more of their data
                pieces = min(groups * stage.parts, threads)
                groups = gcd(gcd(stage.groups, samples), pieces)
                job.parts = pieces // groups
            else:  # as many for each thread, and no smaller than a full batch's
                pieces = stage.groups * samples // self.capacity // threads
                groups = min(groups, max(pieces, 1) * threads)
        pieces = min(groups * job.parts * job.blocks - stage.first_piece, stage.most_pieces)
        threads = min(threads, pieces)
        if thread >= threads:
            return 1
        own = share(pieces, thread, threads)
        if threads == 1 or threads == pieces:
            for piece in range(own.start, own.stop):
                self.run_piece(stage, job, groups, piece, samples)
            return threads
        while count_up(&queues[thread].taken) <= own.stop - own.start:
            self.run_piece(stage, job, groups, own.start + done, samples)
            done += 1
        for other in range(thread + 1, thread + threads):
            own = share(pieces, other % threads, threads)
            while count_up(&queues[other % threads].taken) <= own.stop - own.start:
                piece = own.stop - count_up(&queues[other % threads].stolen)
                self.run_piece(stage, job, groups, piece, samples)
                done += 1
        return <double>pieces / max(done, 1)

    cdef void run_piece(self, const Stage* stage, Job job, Index groups, Index piece,
                        Index samples) noexcept nogil:
        cdef Index slices, cut, i
        cdef Span group, cuts, chunk
        cdef bint timed = self.seconds != NULL and job.thread == 0
        cdef double started = now() if timed else 0, ended
        piece += stage.first_piece
        job.block = piece % job.blocks
        job.part = piece // job.blocks % job.parts
        job.group = piece // (job.blocks * job.parts)
        group = share(samples, job.group, groups)
        slices = ceil_div(group.stop - group.start, stage.slice_size)
        cuts = share(slices, stage.turn, stage.turns)
        for cut in range(cuts.start, cuts.stop):
            chunk = share(group.stop - group.start, cut, slices)
            job.first, job.count = group.start + chunk.start, chunk.stop - chunk.start
            job.fresh = cut == 0
            for i in range(stage.first_op, stage.stop_op):
                (<Op>self.table[i]).run(&job)
                if timed:
                    ended = now()
                    self.seconds[i] += ended - started
                    started = ended


cdef inline Index count_up(Index* counter) noexcept nogil:
    return __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED)


cdef void meet(Index* arrivals, Index expected) noexcept nogil:
    """A barrier. OpenMP's own makes a system call each time."""
    cdef Index spins = 0
    __atomic_add_fetch(arrivals, 1, __ATOMIC_RELEASE)
    while __atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < expected:
        spins += 1
        if spins < EAGER_SPINS:
            spin_once()
        else:
            sched_yield()  # the thread that is late may be waiting for this core


cdef bint note_delay(double started, double delay) noexcept nogil:
    """`delay` is how much longer a stage took than one thread would have needed.

    On a busy machine every barrier waits for a thread that is not running, and a step can take a
    hundred times as long. So work alone for a while, and for longer each time that it recurs.
    """
    global serial_until, patience
    if delay > STALL_SECONDS:
        patience = min(4 * patience, 64) if started < serial_until + 2 * delay else 0.25
        serial_until = now() + min(patience * delay, 0.5)
    return delay > STALL_SECONDS


cdef Port port_of(const Py_buffer* view) noexcept:
    cdef Port port
    cdef int axis
    port.data = <char*>view.buf
    port.pixels, port.single = view.itemsize == 1, view.ndim and view.shape[0] == 1
    for axis in range(4):
        port.steps[axis] = view.strides[axis] // view.itemsize if axis < view.ndim else 0
    return port


cdef Index gcd(Index a, Index b) noexcept nogil:
    while b:
        a, b = b, a % b
    return a


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9
