# Depthwise convolution: each channel has a kernel of its own, so a vector of channels is simply
# multiplied by a vector of weights. The channels need no padding if they fill a vector.
#
# A strip of outputs stays in registers. For each line of the kernel, one load of an input serves
# every tap that meets it. A kernel row is cut into lines of up to 7 taps, and those left over are
# lone lines of one. With a dilation, the outputs of a strip may lie as far apart as the taps do.
# There is too little arithmetic to repay a padded copy, so a table holds the address of each pixel
# that a strip reads, and that of some zeros for the padding.
#
# Pixels of a multiple of 128 channels lie in a few sets of the cache, which would drop a line
# before its next vector is read. If they are read often, their rows are first copied into a ring
# with a longer pitch.
#
# Groups of a few channels work the same way, if one or several fill a vector: there is then a line
# for each in channel of the group too, which a splat or a permutation spreads over its lanes.

from libc.string cimport memset

from cnn_ext.conv.epilogue cimport Epilogue, finish_at
from cnn_ext.conv.sweep cimport Axis, axis_of, extent
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.tile.tile cimport LINE, Finish
from cnn_ext.vectors.copying cimport copy_rows
from cnn_ext.vectors.maths cimport clamp, permute_halves
from cnn_ext.vectors.simd cimport (
    LANES, at, claim, fetch, load, load_bits, opaque, real, real_bits, splat, store, sums_at,
    unshared, vec, vector_start, vectors_in, vfma_into, whole_vectors,
)

import numpy as np

cdef enum:
    LONGEST = 8  # strip; the other length is 7
    WIDEST = 7   # line
    READS = 20   # pixels that a strip reads for one line, at most
    NEAR_REALS = 65536  # a sample this small needs no prefetching
    LEAST_RING = 6144   # fewer reals stay in the level-1 cache however they lie
    MOST_RING = 262144

cdef struct Line:
    Index row, column  # of its first input, from a position's own
    Index member       # the in channel, within its group
    Index weights      # where its first tap is, in rows of the weights

# What one strip reads for a line that is on the image.
cdef struct Reading:
    real* weights  # or their partial sums
    const real_bits* spread
    const real* pixels[READS]

# The sizes of the innermost loops. As constants, they keep the sums in registers.
cdef struct Form:
    int length, taps, step
    bint grouped, splats, gradient

cdef struct Strip:
    const Reading* readings
    Index long_lines, lines  # the lone ones come last
    Index shift  # the readings may be those of a strip `shift` reals before
    const real* ahead  # the first pixel that the next strip is the first to read
    real* target
    Index count, step  # of its positions that are on the image, and between their targets
    Span vectors
    Finish finish


cdef inline bint has_lone_lines(int taps, bint grouped) noexcept nogil:
    """Even a loop over none would slow the commonest kernels by 3%."""
    return grouped or taps != 3


cdef tuple cheapest_cut(walk, bint grouped):
    """The taps of a line, and how far apart a strip's outputs are. A line's loads cost two taps."""
    wide, even = len(walk.taps), 1 in (walk.step, walk.spread)
    lines = {1: [2, 3, 5, 7], 2: [3, 5]}.get(walk.step, []) if even else []
    lines = [taps for taps in lines if wide % taps == 0 or has_lone_lines(taps, grouped)]
    cuts = [(1, 1)] + [(taps, walk.spread) for taps in lines if taps == 3 or not grouped]
    return min([(len(walk.tile_starts(LONGEST, apart)) * (wide + 2 * sum(divmod(wide, taps))),
                 taps, apart) for taps, apart in cuts])[1:]


cdef class DepthwiseSweep(Op):
    """`members` is the number of channels in a group. Weights are [tap][member][channel]."""

    cdef Tensor source, target
    cdef Epilogue epilogue
    cdef Axis down, across
    cdef Index height, width, target_width, members, length, taps, long_lines
    cdef const Index[:, ::1] lines
    cdef const Index[::1] columns  # where the strips of a row start
    cdef const real_bits[:, ::1] spreads  # for each member, the permutation
    cdef real[:, ::1] weights
    cdef Index tap_step
    cdef Index pitch, ring_rows, ring_start  # of the pixels that are read; the ring is in `scratch`
    cdef const real[::1] zeros

    def __init__(self, Tensor source, Tensor target, down, across, Index members):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.height, self.width, self.target_width = source.height, source.width, target.width
        if source.width == target.width == len(across.taps) == 1 and across.offsets[0] == 0:
            down, across = across, down  # a column of pixels lies as a row does
            self.height, self.width, self.target_width = 1, source.height, target.height
        self.down, self.across, self.members = axis_of(down), axis_of(across), members
        self.taps, self.across.spread = cheapest_cut(across, members > 1)
        wide = len(across.taps)
        covered = wide - wide % self.taps if self.taps > 1 else 0
        long, lone = [
            [(down.offsets[i], across.offsets[j], member, (i * wide + j) * members + member)
             for i in range(len(down.taps)) for j in range(*firsts) for member in range(members)]
            for firsts in ((0, covered, self.taps), (covered, wide, 1))]
        self.lines, self.long_lines = np.array(long + lone + [(0, 0, 0, 0)], np.intp), len(long)
        self.spreads = (np.arange(LANES) // members * members
                        + np.arange(members)[:, None]).astype(f"i{sizeof(real)}")
        starts = [across.tile_starts(length, self.across.spread) for length in (7, LONGEST)]
        self.length = 7 if len(starts[0]) == len(starts[1]) else LONGEST
        self.columns = np.sort(np.array(starts[self.length - 7], np.intp))
        self.zeros = np.zeros(whole_vectors(source.pitch), f"f{sizeof(real)}")
        self.make_room(len(down.taps) * wide // (down.step * across.step))
        self.max_parts = down.count * len(self.columns)
        self.cost = (<double>source.count * down.count * across.count * source.pitch / LANES
                     * (0.8 * len(down.taps) * wide * members + 6))

    cdef void make_room(self, Index readings):
        """For the table and, if each input has enough `readings` to repay it, for a ring."""
        cdef Index pitch = self.source.pitch, rows = min(self.down.reach, self.height)
        cdef Index ring = rows * self.width * (pitch + LINE), evenness = min(pitch & -pitch, 512)
        cdef bint crowded = LANES < LINE and evenness >= 128 and evenness * readings >= 1024
        self.ring_rows = rows if crowded and rows > 1 and LEAST_RING <= ring <= MOST_RING else 0
        self.ring_start = ceil_div(len(self.lines) * sizeof(Reading), LINE * sizeof(real)) * LINE
        self.pitch = pitch + LINE if self.ring_rows else pitch
        self.scratch = Tensor(1, self.ring_start + (ring if self.ring_rows else 0))

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index pitch = self.source.pitch, strips = self.columns.shape[0]
        cdef Index span = extent(&self.across, (self.length - 1) * self.across.spread + 1)
        cdef Index n, _, row, strip, column, left, copied
        cdef bint gradient = self.sums is not None, inside, was_inside
        cdef bint adds = not gradient and self.epilogue.residual is not None
        # The 1×1 convolutions around it share out their channels too if they have few pixels.
        cdef bint by_channels = not gradient and 7 * self.height * self.width * job.count < pitch
        cdef Span mine = share(self.max_parts, job.part, 1 if by_channels else job.parts)
        cdef real* weights = sums_at(self.sums, job) if gradient else &self.weights[0, 0]
        cdef const real* sample
        cdef Strip s
        s.vectors = share(vectors_in(pitch), job.part, job.parts if by_channels else 1)
        s.readings, s.ahead = <Reading*>at(self.scratch, job), NULL
        s.step = self.across.spread * self.across.stride * pitch
        if gradient and job.fresh:
            memset(weights, 0, self.sums.size * sizeof(real))
        for n in range(job.count):
            sample, was_inside = at(self.source, job) + n * self.source.size, False
            row, strip, copied = mine.start // strips, mine.start % strips, 0
            for _ in range(mine.start, mine.stop):
                if self.ring_rows:
                    copied = self.fill_ring(job, sample, row, copied, s.vectors)
                column = self.columns[strip]
                left = column * self.across.step + self.across.low
                inside = left >= 0 and left + span <= self.width
                if inside and was_inside:
                    s.shift += (column - self.columns[strip - 1]) * self.across.step * self.pitch
                else:
                    self.locate(job, &s, sample, weights, row, column)
                if (adds or self.source.size > NEAR_REALS) and not self.ring_rows:
                    s.ahead = sample + pitch * (
                        ((row - 1) * self.down.step + self.down.low + self.down.reach) * self.width
                        + self.across.low + extent(&self.across, (strip + 1) * self.length))
                s.count = self.length
                while column + (s.count - 1) * self.across.spread >= self.across.count:
                    s.count -= 1
                s.target = at(self.target, job) + n * self.target.size + pitch * (
                    (self.down.first + row * self.down.stride) * self.target_width
                    + self.across.first + column * self.across.stride)
                self.visit(job, &s)
                strip, was_inside = strip + 1, inside
                if strip == strips:
                    row, strip, was_inside = row + 1, 0, False

    cdef Index fill_ring(self, const Job* job, const real* sample, Index row, Index copied,
                         Span vectors) noexcept nogil:
        """Copies what that row of outputs reads, after the first `copied` rows. Returns the end."""
        cdef Index top = row * self.down.step + self.down.low, pitch = self.source.pitch, y
        cdef Index stop = min(top + self.down.reach, self.height), first = vectors.start * LANES
        cdef real* ring = at(self.scratch, job) + self.ring_start + first
        for y in range(max(top, copied), stop):
            copy_rows(sample + y * self.width * pitch + first, pitch,
                      ring + y % self.ring_rows * self.width * self.pitch, self.pitch, self.width,
                      vectors.stop * LANES - first)
        return max(stop, copied)

    cdef void locate(self, const Job* job, Strip* s, const real* sample, real* weights, Index row,
                     Index column) noexcept nogil:
        """Fills in the readings of the strip at that position."""
        cdef Reading* readings = <Reading*>at(self.scratch, job)
        cdef const Line* lines = <const Line*>&self.lines[0, 0]
        cdef const real* zeros = &self.zeros[0]
        cdef Index pitch = self.pitch, width = self.width, k, i, y, x, member
        cdef Index skip = self.across.spread, count = 0, lone = 0
        cdef Index reads = (self.length - 1) * self.across.step + self.taps
        if self.ring_rows:
            sample = at(self.scratch, job) + self.ring_start
        for k in range(self.lines.shape[0] - 1):
            if k == self.long_lines:
                skip, reads = skip * self.across.step, self.length
            y, x = row * self.down.step + lines[k].row, column * self.across.step + lines[k].column
            if not 0 <= y < self.height:
                continue
            if self.ring_rows:
                y %= self.ring_rows
            readings[count].weights = weights + lines[k].weights * self.tap_step
            readings[count].spread = &self.spreads[lines[k].member, 0]
            member = lines[k].member if self.members == LANES else 0
            for i in range(reads):
                readings[count].pixels[i] = (sample + (y * width + x) * pitch + member
                                             if <size_t>x < <size_t>width else zeros)
                x += skip
            count, lone = count + 1, lone + (k >= self.long_lines)
        s.lines, s.long_lines, s.shift = count, count - lone, 0

    cdef void visit(self, const Job* job, Strip* s) noexcept nogil:
        pass


cdef class DepthwiseCorrelate(DepthwiseSweep):
    """target = the epilogue of the weights swept over source."""

    def __init__(self, Tensor source, Tensor target, down, across, Index members,
                 real[:, ::1] weights, Epilogue epilogue):
        super().__init__(source, target, down, across, members)
        self.weights, self.tap_step, self.epilogue = weights, weights.shape[1], epilogue
        self.tensors += epilogue.tensors

    cdef void visit(self, const Job* job, Strip* s) noexcept nogil:
        s.finish = finish_at(self.epilogue, self.target, s.target, 0, job)
        with_line(self, s, False)
        if self.epilogue.late:
            self.epilogue.run_late(s.target, s.count, s.step,
                                   Span(s.vectors.start * LANES, s.vectors.stop * LANES))


cdef class DepthwiseWeightGradient(DepthwiseSweep):
    """Partial sums of x * dy."""

    def __init__(self, Tensor x, Tensor dy, down, across, Index members):
        super().__init__(x, dy, down, across, members)
        self.tap_step = whole_vectors(x.pitch) + LANES  # or all taps may share a cache set
        self.sums = Tensor(0, x.channels, len(down.taps) * len(across.taps) * members, 1,
                           self.tap_step)

    cdef void visit(self, const Job* job, Strip* s) noexcept nogil:
        with_line(self, s, True)


cdef inline void with_line(DepthwiseSweep op, const Strip* s, bint gradient) noexcept nogil:
    if op.members == LANES:
        with_step(op, s, Form(0, 3, 0, True, True, gradient))
    elif op.members > 1:
        with_step(op, s, Form(0, 3, 0, True, False, gradient))
    elif op.taps == 3:
        with_step(op, s, Form(0, 3, 0, False, False, gradient))
    elif op.taps == 5:
        with_step(op, s, Form(0, 5, 0, False, False, gradient))
    elif op.taps == 7:
        with_length(op, s, Form(0, 7, 1, False, False, gradient))
    else:
        with_length(op, s, Form(0, 2, 1, False, False, gradient))


cdef inline void with_step(DepthwiseSweep op, const Strip* s, Form form) noexcept nogil:
    if op.across.step == 1:
        form.step = 1
        with_length(op, s, form)
    else:
        form.step = 2
        with_length(op, s, form)


cdef inline void with_length(DepthwiseSweep op, const Strip* s, Form form) noexcept nogil:
    if op.length == 7:
        form.length = 7
        sweep_strip(op, s, form)
    else:
        form.length = LONGEST
        sweep_strip(op, s, form)


cdef inline void sweep_strip(DepthwiseSweep op, const Strip* s, Form form) noexcept nogil:
    """`strip` holds the outputs' sums or, for the weight gradient, dy."""
    cdef vec strip[LONGEST]
    cdef Index pitch = op.source.pitch, step = s.step, v, c, k
    cdef Index tap_step = op.tap_step * op.members
    cdef real* y
    cdef Form lone = Form(form.length, 1, 1, form.grouped, form.splats, form.gradient)
    cdef int i
    for v in range(s.vectors.start, s.vectors.stop):
        c = vector_start(v, pitch)
        y = s.target + c
        if s.ahead:
            look_ahead(op, s, v, y + form.length * step, step, form)
        for i in range(form.length):
            strip[i] = splat(0)
            if form.gradient and i < s.count:
                strip[i], y = load(y), opaque(y + step)
            elif not form.gradient and s.finish.bias:
                strip[i] = load(s.finish.bias + c)
        for k in range(s.long_lines):
            add_line(s, &s.readings[k], v, pitch, tap_step, strip, form)
        if has_lone_lines(form.taps, form.grouped):
            for k in range(s.long_lines, s.lines):
                add_line(s, &s.readings[k], v, pitch, tap_step, strip, lone)
        if not form.gradient:
            store_strip(s, strip, c, step, form.length)


cdef inline void add_line(const Strip* s, const Reading* reading, Index v, Index pitch,
                          Index tap_step, vec* strip, Form form) noexcept nogil:
    if form.gradient:
        add_to_taps(s, reading, v, pitch, tap_step, strip, form)
    else:
        add_to_strip(s, reading, vector_start(v, pitch), tap_step, strip, form, 0)
        if form.step == 2:
            add_to_strip(s, reading, vector_start(v, pitch), tap_step, strip, form, 1)


cdef inline void look_ahead(DepthwiseSweep op, const Strip* s, Index v, real* y, Index step,
                            Form form) noexcept nogil:
    """Asks for x in order, which the processor's own prefetching then follows."""
    cdef Index fresh = form.length * form.step, _, k
    cdef const real* x = s.ahead + v * fresh * LANES
    for _ in range(op.down.step):
        for k in range(ceil_div(fresh * LANES, LINE)):
            fetch(x + k * LINE)
        x += op.width * op.source.pitch
    for _ in range(form.length if v * LANES % LINE == 0 else 0):
        if form.gradient:
            fetch(y)
        else:
            claim(y)
            if s.finish.addend:
                fetch(s.finish.addend + (y - s.target))
        y = opaque(y + step)


cdef inline void store_strip(const Strip* s, vec* strip, Index c, Index step,
                             int length) noexcept nogil:
    """As `finished` does, but with each question asked once."""
    cdef real* y = s.target + c
    cdef int i
    if s.finish.addend:
        for i in range(length):
            if i < s.count:
                strip[i] = strip[i] + load(s.finish.addend + c + i * step)
    if s.finish.clamps:
        for i in range(length):
            strip[i] = clamp(strip[i], splat(s.finish.low), splat(s.finish.high))
    for i in range(length):
        if i == s.count:
            break
        store(y, strip[i])
        y = opaque(y + step)


cdef inline vec read(const Reading* reading, int pixel, Index offset, Form form) noexcept nogil:
    cdef const real* x = reading.pixels[pixel] + offset
    if form.splats:
        return splat(x[0])
    return permute_halves(load(x), load_bits(reading.spread)) if form.grouped else load(x)


cdef inline void add_to_strip(const Strip* s, const Reading* reading, Index c, Index tap_step,
                              vec* strip, Form form, int first) noexcept nogil:
    """strip[i] += x[i * step + j] * weights[j], for j = first, first + step, ...

    One x at a time needs the fewest registers.
    """
    cdef vec taps[WIDEST]
    cdef const real* weights = reading.weights + c + first * tap_step
    cdef vec x
    cdef int count = (form.taps - first + form.step - 1) // form.step, i, k
    for k in range(count):
        taps[k], weights = load(weights), opaque(weights + form.step * tap_step)
    for i in range(form.length + count - 1):
        x = read(reading, i * form.step + first, s.shift + c, form)
        for k in range(count):
            if 0 <= i - k < form.length:
                strip[i - k] = vfma_into(x, taps[k], strip[i - k])


cdef inline void add_to_taps(const Strip* s, const Reading* reading, Index v, Index pitch,
                             Index tap_step, const vec* dy, Form form) noexcept nogil:
    """taps[j] += x[i * step + j] * dy[i]"""
    cdef vec taps[WIDEST]
    cdef vec x[READS]
    cdef Index c = vector_start(v, pitch)
    cdef real* sums = reading.weights + c
    cdef int step = form.step, i, j
    for j in range(form.taps):
        taps[j] = splat(0)
    for i in range(form.length):
        if i == s.count:  # a dy of zero would turn an infinite x into NaN
            break
        for j in range(form.taps):
            if i == 0 or j >= form.taps - step:
                x[i * step + j] = read(reading, i * step + j, s.shift + c, form)
            taps[j] = vfma_into(x[i * step + j], dy[i], taps[j])
    for j in range(form.taps):
        if c < v * LANES:
            taps[j] = unshared(v, pitch, taps[j])
        store(sums, load(sums) + taps[j])
        sums = opaque(sums + tap_step)


cdef class DepthwiseWeights(Op):
    """Copies the chosen taps. `transposed` swaps in and out channels within each group, for dx.

    `scale` folds a batch norm in.
    """

    cdef const real[:, :, ::1] weight
    cdef const Index[::1] taps
    cdef const real[::1] scale
    cdef real[:, ::1] target
    cdef Index channels
    cdef bint transposed, scaled

    def __init__(self, const real[:, :, ::1] weight, Index channels, const Index[::1] taps,
                 bint transposed, const real[::1] scale or None, real[:, ::1] target):
        self.weight, self.channels, self.taps, self.target = weight, channels, taps, target
        self.transposed = transposed and weight.shape[1] > 1
        self.scale, self.scaled = scale, scale is not None
        self.whole, self.cost = True, <double>target.shape[0] * channels

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index members = self.weight.shape[1], row, tap, member, c
        cdef Span mine = share(self.taps.shape[0] * members, job.part, job.parts)
        for row in range(mine.start, mine.stop):
            tap, member = self.taps[row // members], row % members
            if self.transposed:  # `members` is a power of two
                for c in range(self.channels):
                    self.target[row, c] = self.weight[tap, c & (members - 1),
                                                      (c & -members) + member]
            else:
                for c in range(self.channels):
                    self.target[row, c] = self.weight[tap, member, c]
            for c in range(self.channels if self.scaled else 0):
                self.target[row, c] *= self.scale[c]
