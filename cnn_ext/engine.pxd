ctypedef Py_ssize_t Index

cpdef enum:
    MAX_PIECES = 32  # of one stage, and so the largest team
    MAX_PORTS = 32  # the arrays that one run takes

# An array of the caller's, as [sample][channel][row][column] with steps in elements.
cdef struct Port:
    char* data
    bint pixels  # uint8, divided by 255 when read; else reals, or int64 labels
    bint single  # it has one sample, so the first step means nothing
    Index steps[4]

# One call of an operation: some samples, and a share of the work on them.
cdef struct Job:
    Index first, count   # the samples
    Index part, parts    # a share of their rows or outputs
    Index block, blocks  # a share of the weights, for a weight gradient
    Index group          # with `part`, names the partial sums that this job owns
    bint fresh           # those sums hold nothing yet
    Index thread
    const Port* ports

cdef struct Span:
    Index start, stop

cdef struct Stage:
    Index first_op, stop_op
    Index groups, parts, blocks, slice_size
    bint fixed  # it keeps partial sums, so its split must not follow the thread count
    bint python
    double cost
    # The share of the stage to run now: a run of its pieces, and one turn of each one's slices.
    Index first_piece, most_pieces, turn, turns

# Counts of a thread's own pieces. It takes them from the front, and other threads from the back.
cdef struct Queue:
    Index taken, stolen
    char apart[112]  # from the next one's cache line

# What the threads share while they run some stages together.
cdef struct Team:
    Index arrivals       # at all the barriers so far
    const Stage* stop
    char apart[112]
    Queue queues[2][MAX_PIECES]  # for this stage and the next
    double started, due  # this stage, and when one thread would have finished it


cdef class Tensor:
    cdef readonly Index count, height, width, channels, pitch, size
    cdef readonly bint local
    cdef char* data
    cdef Index thread_step
    cdef readonly object memory
    cdef public bint borrowable
    cdef char* borrowed


cdef class Op:
    cdef public str label
    cdef public double flops
    cdef readonly tuple tensors
    cdef readonly Tensor scratch, sums, overread
    cdef readonly double cost
    cdef readonly Index grain, max_parts, max_blocks
    cdef readonly bint whole

    cdef void attach(self, const Port* ports) noexcept nogil
    cdef void run(self, const Job* job) noexcept nogil


cdef class Program:
    cdef readonly list ops
    cdef readonly Index capacity, stage_count
    cdef readonly int max_threads
    cdef void** table
    cdef Stage* stages
    cdef double* seconds
    cdef bint is_short
    cdef Index runs
    cdef double fastest[2]  # seconds on a team and alone, of their latest few runs

    cdef void attach(self, const Port* ports) noexcept nogil
    cdef void execute(self, const Stage* stage, Index count, const Port* ports, Index samples,
                      int threads) noexcept nogil
    cdef void run_stages(self, const Stage* stage, Index count, const Port* ports, Index samples,
                         int threads) noexcept nogil
    cdef int run_in_turns(self, Stage stage, const Port* ports, Index samples,
                          int threads) except -1
    cdef void work_in_team(self, const Stage* stage, const Stage* end, const Port* ports,
                           Index samples, Index thread, Team* team) noexcept nogil
    cdef double work(self, const Stage* stage, const Port* ports, Index samples, Index thread,
                     Index threads, Queue* queues) noexcept nogil
    cdef void run_piece(self, const Stage* stage, Job job, Index groups, Index piece,
                        Index samples) noexcept nogil


cdef int team_size() noexcept nogil


cdef inline Span share(Index total, Index part, Index parts) noexcept nogil:
    """The `part`-th of `parts` nearly equal runs of range(total)."""
    cdef Span span
    span.start, span.stop = 0, total
    if parts > 1:
        span.start, span.stop = total * part // parts, total * (part + 1) // parts
    return span


cdef inline Index ceil_div(Index a, Index b) noexcept nogil:
    return (a + b - 1) // b
