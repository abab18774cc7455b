# The backward pass of a convolution that a 2×2 max-pool follows. Only each window's winner has a
# gradient, so three quarters of the usual products are with zero. These kernels skip them:
#
#     dweight[o] = sum over windows of dy[o] * (the patch of x under the winner of channel o)
#     dx under a window += sum over o of dy[o] * (weight[o], moved to the winner of channel o)
#
# Each out channel has its own winner, so vectors run along a kernel row of in channels instead,
# as in patches.pyx. The stride is 1, and there is no dilation.

from libc.math cimport NAN, isfinite
from libc.string cimport memmove, memset

from cnn_ext.conv.epilogue cimport beside
from cnn_ext.conv.patches cimport PatchSweep, Picks, add_picks, padded_to_rounds, vectors_held
from cnn_ext.conv.sweep cimport Block, GradientSweep
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.vectors.copying cimport copy_rows, grid, move, roomy_grid
from cnn_ext.vectors.maths cimport load_halves, only_first_or, permute, to_whole_numbers
from cnn_ext.vectors.simd cimport (
    LANES, at, equal, if_any_winner, interleave, less, load, load_bits, mask, only_first, real,
    real_bits, splat, store, store_bits, sum_lanes, sums_at, vec, vectors_in, vfma_into,
    whole_vectors,
)
from cnn_ext.vectors.sums cimport sum_strided

import numpy as np

cdef enum:
    PICKED_WINDOWS = 128  # whose winners are located at once


cdef inline mask place_in_window(vec winner, real_bits pitch, real_bits line) noexcept nogil:
    cdef mask right = equal(winner, splat(1)) | equal(winner, splat(3))
    return (right & pitch) + (less(splat(1), winner) & line)


cdef class ArgmaxWeightGradient(PatchSweep):
    cdef Tensor winners
    cdef const Index[::1] corners

    def __init__(self, Tensor x, Tensor dy, down, across, Tensor winners):
        super().__init__(x, dy, down, across, True)
        self.winners, self.tensors = winners, (x, dy, winners)
        self.corners = corners_of(self)

    cdef void run(self, const Job* job) noexcept nogil:
        PatchSweep.run(self, job)
        if job.part == 0 and not all_finite(at(self.source, job), job.count * self.source.size):
            self.spread_nan(job, self.outputs_of(job))

    cdef void visit(self, const Job* job, const Block* block, Span outputs) noexcept nogil:
        cdef const real* dy = block.target
        cdef real_bits places[PICKED_WINDOWS * LANES]
        cdef real amounts[PICKED_WINDOWS * LANES]
        cdef const real* winners = beside(self.winners, self.target, dy, job)
        cdef Index pitch = self.target.pitch, run, start, o, k
        cdef vec winner
        cdef Picks p
        p.source = self.patches_of(job, block)
        for run in range(ceil_div(block.pixels // 4, PICKED_WINDOWS)):
            start = run * PICKED_WINDOWS
            p.count = min(block.pixels // 4 - start, <Index>PICKED_WINDOWS)
            for o in range(outputs.start, outputs.stop):
                for k in range(0 if o % LANES else p.count):
                    winner = load(winners + (start + k) * pitch + o)
                    store_bits(places + k * LANES, <real_bits>self.corners[start + k]
                               + place_in_window(winner, self.pitch, self.line))
                    store(amounts + k * LANES,
                          if_any_winner(winner, load(dy + (start + k) * pitch + o)))
                p.places, p.amounts = places + o % LANES, amounts + o % LANES
                self.add(job, &p, LANES, o)

    cdef void spread_nan(self, const Job* job, Span outputs) noexcept nogil:
        """A skipped product with an x that is not finite is NaN. It spreads to all the taps."""
        cdef Index pitch = self.sums_pitch, c, i, j
        for c in range(self.inputs):
            if not is_finite_channel(self.source, job, c):
                for i in range(outputs.start * self.sums.width, outputs.stop * self.sums.width):
                    for j in range(self.across.reach):
                        sums_at(self.sums, job)[i * self.sums.pitch + j * pitch + c] = NAN


cdef class GreyWeightGradient(GradientSweep):
    """The same for one in channel, with out channels in the lanes: a permutation picks their x.

    One vector holds two rows under a window, so the kernel must be narrower than half a vector.
    """

    cdef Tensor winners
    cdef const Index[::1] corners

    def __init__(self, Tensor x, Tensor dy, down, across, Tensor winners):
        super().__init__(x, dy, down, across, 1, True)
        self.winners, self.tensors = winners, (x, dy, winners)
        self.corners, self.overread = corners_of(self), None if self.copied else x
        self.keep_sums(Tensor(0, self.outputs, self.depth, 1, dy.pitch), 48)
        self.cost /= 2

    cdef void run(self, const Job* job) noexcept nogil:
        cdef real* sums = sums_at(self.sums, job)
        cdef Index i
        if job.fresh:
            memset(sums, 0, self.sums.size * sizeof(real))
        self.sweep(job, share(self.target.height, job.part, job.parts), Span(0, 0))
        if job.part == 0 and not all_finite(at(self.source, job), job.count * self.source.size):
            for i in range(0 if is_finite_channel(self.source, job, 0) else self.sums.size):
                sums[i] = NAN

    cdef void visit(self, const Job* job, const Block* block, Span _) noexcept nogil:
        cdef Index v
        if LANES >= 16 and 2 * self.outputs <= LANES:
            add_kernel(self, job, block, 0, True)
            return
        for v in range(self.target.pitch // LANES):
            add_kernel(self, job, block, v * LANES, False)


cdef inline void add_kernel(GreyWeightGradient op, const Job* job, const Block* block,
                            Index channel, bint twins) noexcept nogil:
    if op.across.reach == 3:
        add_kernel_rows(op, job, block, channel, 0, 3, 3, twins)
    else:
        add_kernel_rows(op, job, block, channel, 0, 3, 5, twins)
        add_kernel_rows(op, job, block, channel, 3, 2, 5, twins)


cdef inline void add_kernel_rows(GreyWeightGradient op, const Job* job, const Block* block,
                                 Index channel, int first, int rows, int kernel,
                                 bint twins) noexcept nogil:
    """With `twins`, the upper half of the lanes take the next window of the row."""
    cdef vec totals[3][5]
    cdef const real* dy = block.target + channel
    cdef const real* winners = beside(op.winners, op.target, dy, job)
    cdef const real* x
    cdef real* sums = sums_at(op.sums, job) + first * kernel * op.sums.pitch + channel
    cdef Index pitch = op.target.pitch, line = op.line, width = op.target.width, k = 0, left = width
    cdef vec winner, amount, two_rows
    cdef mask lane, next_window = to_whole_numbers(only_first_or(LANES // 2, splat(0), splat(2)))
    cdef int i, j
    for i in range(rows):
        for j in range(kernel):
            totals[i][j] = splat(0)
    while k < block.pixels // 4:
        x = block.window + op.corners[k] + first * line
        if twins and left > 1:
            winner, amount = load_halves(winners, winners + pitch), load_halves(dy, dy + pitch)
        else:
            winner, amount = load(winners), load(dy)
            winner = only_first_or(LANES // 2, winner, splat(NAN)) if twins else winner
        amount, lane = if_any_winner(winner, amount), to_whole_numbers(winner)
        lane = lane + (lane & 2) * (LANES // 4 - 1)  # the lower row starts at LANES / 2
        if twins and left > 1:
            lane, k, left = lane + next_window, k + 1, left - 1
            winners, dy = winners + pitch, dy + pitch
        for i in range(rows):
            two_rows = load_halves(x + i * line, x + (i + 1) * line)
            for j in range(kernel):
                totals[i][j] = vfma_into(permute(two_rows, lane + j), amount, totals[i][j])
        winners, dy, k, left = winners + pitch, dy + pitch, k + 1, left - 1 or width
    for i in range(rows):
        for j in range(kernel):
            if twins:
                totals[i][j] = totals[i][j] + interleave(totals[i][j], splat(0), LANES // 2, 1)
            store(sums, load(sums) + totals[i][j])
            sums += pitch


cdef corners_of(GradientSweep op):
    """The offset of each window."""
    return np.reshape(op.pixels, (-1, 2, op.across.count))[:, 0, ::2].flatten()


cdef bint is_finite_channel(Tensor x, const Job* job, Index channel) noexcept nogil:
    cdef Index i
    for i in range(job.count * x.height * x.width):
        if not isfinite(at(x, job)[i * x.pitch + channel]):
            return False
    return True


cdef bint all_finite(const real* values, Index count) noexcept nogil:
    """True proves it. False may also come from a padding lane, or an overflow."""
    return count >= LANES and isfinite(sum_lanes(
        sum_strided(values, count // LANES, LANES) + load(values + count - LANES)))


cdef class BorderWeights(Op):
    """Lays weights out as [out channel][row][column][in channel], each kernel in a frame of zeros.

    Neighbouring kernels share a frame. The table ends in what each in channel of dx starts from:
    zero or, as the skipped products would make it, NaN if one of its weights is not finite.
    """

    cdef const real[:, :, :, ::1] weight
    cdef real[::1] target
    cdef Index outputs, pitch, line, plane, blank

    def __init__(self, const real[:, :, :, ::1] weight, Index outputs, allocate):
        self.weight, self.outputs, self.whole = weight, outputs, True
        self.pitch = whole_vectors(weight.shape[2])
        self.line = (weight.shape[1] + 1) * self.pitch
        self.plane = (weight.shape[0] + 1) * self.line
        self.blank = outputs * self.plane + self.line + self.pitch
        self.target = allocate(self.blank + self.pitch + 8 * LANES)  # a last round reads on
        self.cost = 0.5 * self.blank

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index inputs = self.weight.shape[2], step = self.weight.shape[3], i, j, c, v
        cdef Index taps = self.weight.shape[0] * self.weight.shape[1]
        cdef real* tap
        cdef vec zero
        if job.part:
            return
        for i in range(self.weight.shape[0]):
            for j in range(self.weight.shape[1]):
                tap = &self.target[(i + 1) * self.line + (j + 1) * self.pitch]
                move(grid(&self.weight[i, j, 0, 0], 1, step), roomy_grid(tap, self.plane),
                     self.outputs, inputs)
        for c in range(inputs):
            zero = splat(0)
            for i in range(taps):
                for v in range(vectors_in(self.outputs)):
                    zero = zero + only_first(self.outputs - v * LANES, splat(0) * load(
                        &self.weight[0, 0, c, v * LANES] + i * inputs * step))
            self.target[self.blank + c] = sum_lanes(zero)


cdef class ArgmaxInputGradient(Op):
    """Jobs share out the rows of dx, since the patches under neighbouring windows overlap."""

    cdef Tensor dy, dx, winners
    cdef BorderWeights weights
    cdef Index top, left, reach
    cdef const Index[::1] vectors  # of a patch: their offsets into the weights,
    cdef const Index[::1] spots    # and into a band of dx with its padding
    cdef const real_bits[::1] kernels  # where each out channel's weights begin
    cdef Index band_line
    cdef int held

    def __init__(self, Tensor dy, Tensor dx, down, across, Tensor winners, BorderWeights weights):
        self.dy, self.dx, self.winners, self.tensors = dy, dx, winners, (dy, dx, winners)
        self.weights, self.top, self.left = weights, -down.offsets[0], -across.offsets[0]
        self.reach = len(down.taps) + 1
        self.band_line = max(across.count + len(across.taps) - 1, self.left + dx.width) * dx.pitch
        row = np.arange(0, (len(across.taps) + 1) * dx.pitch, LANES)
        rows = np.arange(self.reach)[:, None]
        self.held = vectors_held(self.reach * len(row))
        self.vectors = padded_to_rounds((rows * weights.line + row).ravel(), self.held)
        self.spots = (rows * self.band_line + row).ravel()
        self.kernels = (np.arange(dy.pitch, dtype=f"i{sizeof(real)}") * weights.plane
                        + weights.line + dx.pitch)
        self.scratch = Tensor(1, self.reach * self.band_line + 2 * dy.width * dy.pitch)
        self.max_parts = max(1, dy.height // 4)
        self.cost = (<double>dy.count * dy.height * dy.width * len(self.vectors)
                     * (0.9 * dy.channels + 2))

    cdef void run(self, const Job* job) noexcept nogil:
        """The band holds the rows under one row of windows. Its top two are then complete."""
        cdef Span mine = share(self.dx.height, job.part, job.parts)
        cdef Index line = self.dx.width * self.dx.pitch, band_line = self.band_line, n, row, y, i
        cdef Index first = ceil_div(max(mine.start + self.top - self.reach + 1, 0), 2)
        cdef real* band = at(self.scratch, job)
        for n in range(job.count):
            self.clear(band, self.reach)
            for row in range(first, ceil_div(mine.stop + self.top, 2)):
                if row < self.dy.height:
                    self.add_windows(job, n * self.dy.size + row * self.dy.width * self.dy.pitch)
                for i in range(2):
                    y = 2 * row + i - self.top
                    if mine.start <= y < mine.stop:
                        copy_rows(band + i * band_line + self.left * self.dx.pitch, 0,
                                  at(self.dx, job) + n * self.dx.size + y * line, 0, 1, line)
                memmove(band, band + 2 * band_line, (self.reach - 2) * band_line * sizeof(real))
                self.clear(band + (self.reach - 2) * band_line, 2)

    cdef void clear(self, real* band, Index rows) noexcept nogil:
        cdef Index pitch = self.dx.pitch, v, i
        cdef vec blank
        for v in range(pitch // LANES):
            blank = load(&self.weights.target[self.weights.blank + v * LANES])
            for i in range(rows * self.band_line // pitch):
                store(band + i * pitch + v * LANES, blank)

    cdef void add_windows(self, const Job* job, Index offset) noexcept nogil:
        cdef const real* dy = at(self.dy, job) + offset
        cdef const real* winners = at(self.winners, job) + offset
        cdef Index pitch = self.dy.pitch, column, v, k
        cdef real* band = at(self.scratch, job)
        cdef real* amounts = band + self.reach * self.band_line
        cdef real_bits* places = <real_bits*>amounts + self.dy.width * pitch
        cdef Picks p
        for v in range(pitch // LANES):
            for column in range(self.dy.width):
                k = column * pitch + v * LANES
                store(amounts + k, if_any_winner(load(winners + k), load(dy + k)))
                store_bits(places + k, load_bits(&self.kernels[v * LANES]) - place_in_window(
                    load(winners + k), self.dx.pitch, self.weights.line))
        p.source, p.count = &self.weights.target[0], self.dy.channels
        for column in range(self.dy.width):
            p.amounts, p.places = amounts + column * pitch, places + column * pitch
            add_picks(&p, 1, &self.vectors[0], &self.spots[0], self.spots.shape[0],
                      band + 2 * column * self.dx.pitch, self.held, True)
