# Copies that rearrange: slices, concatenations, padding, shuffles. Every pixel of the target is
# put together in the same way, from vectors that are loaded, permuted and blended in.

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.vectors.copying cimport copy_rows
from cnn_ext.vectors.maths cimport load_each, permute
from cnn_ext.vectors.simd cimport (
    LANES, at, claim, fetch, load, load_bits, mask, opaque, real, real_bits, splat, store, vec,
    vselect,
)
from cnn_ext.vectors.sums cimport PixelOp

cpdef enum:
    PLAIN_RUN, FIRST_RUN  # these start their vectors; in a plain run, every lane stays put
    BLENDING_RUN, ADDING_RUN  # these come back to them
    APART  # added to a kind whose lanes lie too far apart for one load
    MAX_SOURCES = 64

cdef enum:
    LONG_RUN = 1024  # reals, which the processor prefetches well by itself

# `count` vectors of a target's pixel from `target` on, which are loaded `step` apart.
cdef struct Run:
    Index kind, source, offset, step, target, count


cdef inline void copy_either(int kind, Run run, const real_bits* lanes, const real* source,
                             const Index* origins, real* target, Index pitch, Index pixels,
                             vec fill) noexcept nogil:
    if kind != PLAIN_RUN and run.kind >= APART:
        copy_run(kind, True, run, lanes, source, origins, target, pitch, pixels, fill)
    else:
        copy_run(kind, False, run, lanes, source, origins, target, pitch, pixels, fill)


cdef inline void copy_run(int kind, bint apart, Run run, const real_bits* lanes, const real* source,
                          const Index* origins, real* target, Index pitch, Index pixels,
                          vec fill) noexcept nogil:
    cdef int sign_bit = 8 * sizeof(real) - 1
    cdef mask taken = load_bits(lanes), unused = taken >> sign_bit
    cdef Index places[LANES]
    cdef const real* start
    cdef Index pixel, v
    cdef vec value
    # To the next few pixels. The processor's own prefetching cannot follow so many short runs.
    cdef Index ahead = (origins[1] - origins[0]) * pixels if pixels > 1 else 0
    cdef bint long_and_whole = run.step == LANES and run.count * LANES > LONG_RUN
    for v in range(LANES if apart else 0):
        places[v] = max(lanes[v], 0)
    for pixel in range(pixels):
        if origins[pixel] >= 0 and kind == PLAIN_RUN and long_and_whole:
            copy_rows(source + origins[pixel], 0, target, 0, 1, run.count * LANES)
        elif origins[pixel] >= 0:
            start = source + origins[pixel]
            for v in range(run.count):
                if apart:
                    value = load_each(opaque(start + v * run.step), places)
                else:
                    value = load(start + v * run.step)
                    value = value if kind == PLAIN_RUN else permute(value, taken)
                fetch(start + v * run.step + ahead)
                if kind <= FIRST_RUN:
                    claim(target + v * LANES + pixels * pitch)
                if kind == FIRST_RUN:
                    value = vselect(unused, fill, value)
                elif kind == BLENDING_RUN:
                    value = vselect(unused, load(target + v * LANES), value)
                elif kind == ADDING_RUN:
                    value = vselect(unused, splat(0), value) + load(target + v * LANES)
                store(target + v * LANES, value)
        elif kind <= FIRST_RUN:
            for v in range(run.count):
                store(target + v * LANES, fill)
        target += pitch


cdef class Gather(Op):
    """Fills `target` by `runs`. What no run covers gets `fill`.

    `origins[source, pixel]` is where a pixel's offsets count from, and `lanes[run]` says which
    loaded lane each lane takes. In both, -1 stands for none.

    `then` is run on each few pixels as soon as they are there, while they are in the cache.
    """

    cdef Tensor target
    cdef tuple sources
    cdef void* holders[MAX_SOURCES]
    cdef const Index[:, ::1] origins, runs
    cdef const real_bits[:, ::1] lanes
    cdef real fill
    cdef PixelOp then

    def __init__(self, tuple sources, Tensor target, const Index[:, ::1] origins,
                 const Index[:, ::1] runs, const real_bits[:, ::1] lanes, real fill,
                 PixelOp then or None):
        if len(sources) > MAX_SOURCES:
            raise ValueError(f"a gather takes up to {MAX_SOURCES} sources")
        self.sources, self.target, self.fill = sources, target, fill
        self.origins, self.runs, self.lanes = origins, runs, lanes
        for i, source in enumerate(sources):
            self.holders[i] = <void*><Tensor?>source
        self.tensors = (*[source for source in sources if source.size], target)
        if then is not None:
            self.then, self.tensors = then, self.tensors + then.tensors
        self.max_parts = origins.shape[1]
        self.cost = 4.0 * target.count * origins.shape[1] * sum(
            [run[5] * (1 + (run[0] >= APART)) for run in runs])

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.origins.shape[1], job.part, job.parts)
        cdef Index longest = max(2048 // self.target.pitch, 4), n, pixel, pixels
        for n in range(job.count):
            pixel = mine.start
            while pixel < mine.stop:
                pixels = min(longest, mine.stop - pixel)
                self.visit(job, n, pixel, pixels)
                if self.then is not None:
                    self.then.visit(job, n * self.target.size + pixel * self.target.pitch, pixels)
                pixel += longest

    cdef void visit(self, const Job* job, Index n, Index pixel, Index pixels) noexcept nogil:
        cdef Index pitch = self.target.pitch, i
        cdef real* first = at(self.target, job) + n * self.target.size + pixel * pitch
        cdef const real* source
        cdef const Index* origins
        cdef vec fill = splat(self.fill)
        cdef const real_bits* lanes
        cdef real* target
        cdef Run run
        for i in range(self.runs.shape[0]):
            run, lanes = (<const Run*>&self.runs[i, 0])[0], &self.lanes[i, 0]
            source = (at(<Tensor>self.holders[run.source], job) + run.offset
                      + n * (<Tensor>self.holders[run.source]).size)
            origins, target = &self.origins[run.source, pixel], first + run.target
            if run.kind == PLAIN_RUN:
                copy_either(PLAIN_RUN, run, lanes, source, origins, target, pitch, pixels, fill)
            elif run.kind % APART == FIRST_RUN:
                copy_either(FIRST_RUN, run, lanes, source, origins, target, pitch, pixels, fill)
            elif run.kind % APART == BLENDING_RUN:
                copy_either(BLENDING_RUN, run, lanes, source, origins, target, pitch, pixels, fill)
            else:
                copy_either(ADDING_RUN, run, lanes, source, origins, target, pitch, pixels, fill)
