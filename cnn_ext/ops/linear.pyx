# Fully connected layers. The weights are used as they lie, [output][input], so nothing is packed.
#
#     y[n][o]  = bias[o] + sum over i of x[n][i] * weight[o][i]    dot products of rows
#     dx[n][i] = sum over o of dy[n][o] * weight[o][i]             a Product (see tile.pxd)
#     dw[o][i] = sum over n of dy[n][o] * x[n][i]                  a Product

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.ops.optim cimport Update
from cnn_ext.tile.product cimport GATHER_FROM_ROWS, empty_product, offsets
from cnn_ext.tile.sparse cimport multiply_skipping_zeros
from cnn_ext.tile.tile cimport PANEL, RUN_STEPS, Product, share_product
from cnn_ext.vectors.copying cimport Grid, grid, move
from cnn_ext.vectors.simd cimport (
    LANES, TILE_VECTORS, at, fetch, lane, load, only_first, real, relu, splat, sum_each, vec,
    vectors_in, vfma_into,
)

cdef enum:
    DOT_INPUTS = 1024  # four rows of weights this long stay in the level-1 cache,
    DOT_SAMPLES = 66   # while this many rows of x pass from level 2
    CACHED_WEIGHTS = 32768
    FAR_WEIGHTS = 1 << 19


cdef inline void dot_tile(const real* x, Index x_step, const real** weights, Index length,
                          Index ahead, int samples, vec* results) noexcept nogil:
    """Lanes 0 to 3 of results[n] become row n of x dotted with each of four rows of weights.

    The next four rows, if they come from afar, lie so far `ahead`.
    """
    cdef vec sums[6][4]
    cdef vec rows[4]
    cdef vec weight, value
    cdef Index v, tail = length - length % LANES
    cdef int n, o
    for n in range(samples):
        for o in range(4):
            sums[n][o] = splat(0)
    for v in range(length // LANES):
        for n in range(samples if samples < 4 else 0):  # the fewer stay in registers
            rows[n] = load(x + n * x_step + v * LANES)
        for o in range(4):
            weight = load(weights[o] + v * LANES)
            if ahead:
                fetch(weights[o] + v * LANES + ahead)
            if samples < 4:
                for n in range(samples):
                    sums[n][o] = vfma_into(rows[n], weight, sums[n][o])
            else:
                rows[o] = weight
        for n in range(0 if samples < 4 else samples):
            value = load(x + n * x_step + v * LANES)
            for o in range(4):
                sums[n][o] = vfma_into(value, rows[o], sums[n][o])
    if tail < length:
        for o in range(4):
            weight = load(weights[o] + tail)
            for n in range(samples):
                sums[n][o] = sums[n][o] + only_first(
                    length - tail, load(x + n * x_step + tail) * weight)
    for n in range(samples):
        results[n] = sum_each(sums[n][0], sums[n][1], sums[n][2], sums[n][3])


cdef class Dense(Op):
    """What the three passes share: a row of inputs and a row of outputs for each sample.

    The inputs may be an image without padding lanes, if the weights are in its order.
    """

    cdef Tensor inputs, outputs
    cdef Index features
    cdef bint far  # the weights are too many for the level-2 cache

    def __init__(self, Tensor inputs, Tensor outputs):
        self.inputs, self.outputs, self.tensors = inputs, outputs, (inputs, outputs)
        self.features = inputs.height * inputs.width * inputs.channels
        weights = inputs.size * outputs.channels
        self.far = weights > FAR_WEIGHTS
        self.cost = (0.6 * inputs.count + 1.5) * weights / LANES
        # Large weights are shared out instead of the batch, so that each is fetched once.
        self.grain = (6 if inputs.count > 192 else 2) if weights <= CACHED_WEIGHTS else 64

    cdef Index rows_at_once(self, Index samples, Index few) noexcept nogil:
        """Of the weights. Main memory is quick only for a few rows at a time, each in order."""
        if not self.far:
            return self.outputs.channels
        return few if samples < GATHER_FROM_ROWS else 64


cdef class LinearForward(Dense):
    cdef const real[:, ::1] weight
    cdef const real[::1] bias
    cdef bint biased, rectify

    def __init__(self, Tensor x, Tensor y, const real[:, ::1] weight, const real[::1] bias or None,
                 bint rectify):
        super().__init__(x, y)
        self.weight, self.bias, self.biased, self.rectify = weight, bias, bias is not None, rectify
        self.max_parts = ceil_div(y.channels, 4)
        self.overread = y if self.features > DOT_INPUTS else None

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span quads = share(self.max_parts, job.part, job.parts), samples
        cdef Index blocks = ceil_div(job.count, DOT_SAMPLES), block, run, quad
        for block in range(blocks):
            samples = share(job.count, block, blocks)
            for run in range(ceil_div(self.features, DOT_INPUTS)):
                for quad in range(quads.start, quads.stop):
                    self.add_dots(job, samples, run * DOT_INPUTS, 4 * quad)

    cdef void add_dots(self, const Job* job, Span samples, Index start,
                       Index output) noexcept nogil:
        """Add what the inputs from `start` give to four outputs of each sample."""
        cdef Index step = self.inputs.size, left = samples.stop - samples.start, height, n
        cdef Index length = min(self.features - start, <Index>DOT_INPUTS)
        cdef bint rectify = self.rectify and start + length == self.features
        cdef const real* x = at(self.inputs, job) + samples.start * step + start
        cdef real* y = at(self.outputs, job) + samples.start * self.outputs.size + output
        cdef const real* weights[4]
        cdef vec results[6]
        cdef vec bias = splat(0), value
        cdef Index ahead = 4 * self.weight.shape[1] * self.far
        cdef int o
        for o in range(4):
            weights[o] = &self.weight[min(output + o, self.outputs.channels - 1), start]
        if self.biased:
            bias = load(&self.bias[output])
        while left:
            height = 2 if left == 4 else min(left, 3)
            if TILE_VECTORS == 4 and left >= 6 and left != 7:
                height = 6
                dot_tile(x, step, weights, length, ahead, 6, results)
            elif height == 3:
                dot_tile(x, step, weights, length, ahead, 3, results)
            elif height == 2:
                dot_tile(x, step, weights, length, ahead, 2, results)
            else:
                dot_tile(x, step, weights, length, ahead, 1, results)
            for n in range(height):
                if start:
                    value = results[n] + load(y)
                else:
                    value = results[n] + bias
                if rectify:
                    value = relu(value)
                for o in range(4):
                    y[o] = lane(value, o)
                y += self.outputs.size
            x += height * step
            left, ahead = left - height, 0


cdef class LinearBackward(Dense):
    cdef const real[:, ::1] weight
    cdef const Index[::1] dy_rows, dy_steps, dx_rows

    def __init__(self, Tensor dy, Tensor dx, const real[:, ::1] weight):
        super().__init__(dx, dy)
        self.weight, self.dy_steps = weight, offsets(dy.channels, 1)
        self.dy_rows, self.dx_rows = offsets(dy.count, dy.size), offsets(dx.count, dx.size)
        self.grain, self.max_parts = max(self.grain, 4), ceil_div(dx.size, PANEL)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Product p = empty_product()
        cdef Span rows, columns
        share_product(job.count, self.inputs.size, False, job, &rows, &columns)
        p.a, p.a_rows = at(self.outputs, job), &self.dy_rows[0] + rows.start
        p.a_steps, p.depth = &self.dy_steps[0], self.outputs.channels
        p.in_runs = p.depth % RUN_STEPS == 0
        p.b, p.b_step = &self.weight[0, 0] + columns.start, self.weight.shape[1]
        p.c, p.c_rows = at(self.inputs, job) + columns.start, &self.dx_rows[0] + rows.start
        p.rows, p.columns = rows.stop - rows.start, columns.stop - columns.start
        cdef Index depth = p.depth, done = 0
        cdef Index most = self.rows_at_once(p.rows, 16) if p.columns % LANES == 0 else depth
        while done < depth:
            p.depth, p.accumulate = min(most, depth - done), done > 0
            multiply_skipping_zeros(&p)
            p.a_steps, p.b, done = p.a_steps + most, p.b + most * p.b_step, done + most


cdef class LinearWeightGradient(Dense):
    cdef real[:, ::1] gradient
    cdef const Index[::1] dy_rows, dy_steps, gradient_rows
    cdef Update update

    def __init__(self, Tensor x, Tensor dy, real[:, ::1] gradient):
        super().__init__(x, dy)
        self.gradient, self.gradient_rows = gradient, offsets(dy.channels, gradient.shape[1])
        self.dy_rows, self.dy_steps = offsets(dy.channels, 1), offsets(dy.count, dy.size)
        self.whole, self.max_parts = True, max(dy.channels // 6, ceil_div(self.features, PANEL))

    def then(self, Update update):
        """Has each few rows of the gradient used up while in cache. The next overwrite them."""
        self.update, self.cost = update, self.cost + update.cost
        self.label += f" + {update.label}"

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Product p = empty_product()
        cdef Span rows, columns
        cdef Index outputs = self.outputs.channels, height = self.rows_at_once(job.count, 6)
        cdef Index m, first
        share_product(outputs, self.features, outputs >= 48 * job.parts, job, &rows, &columns)
        p.a, p.a_rows = at(self.outputs, job), &self.dy_rows[0] + rows.start
        p.a_steps, p.depth = &self.dy_steps[0], job.count
        p.b, p.b_step = at(self.inputs, job) + columns.start, self.inputs.size
        p.c, p.c_rows = &self.gradient[0, 0] + columns.start, &self.gradient_rows[0] + rows.start
        p.columns, p.far = columns.stop - columns.start, self.far and self.update is None
        while rows.start < rows.stop:
            p.rows = min(height, rows.stop - rows.start)
            multiply_skipping_zeros(&p)
            if self.update is None:
                p.c_rows += height
            for m in range(0 if self.update is None else p.rows):
                first = (self.gradient_rows[rows.start + m] + columns.start) // LANES
                self.update.update(Span(first, first + vectors_in(p.columns)), p.c + p.c_rows[m])
            p.a_rows, rows.start = p.a_rows + height, rows.start + height


cdef class ReorderWeights(Op):
    """Copies rows from Flatten's order to that of `image` or, `backward`, the other way."""

    cdef real[:, ::1] flat, reordered
    cdef Index pixels, channels
    cdef bint backward

    def __init__(self, real[:, ::1] flat, real[:, ::1] reordered, Tensor image, bint backward):
        self.flat, self.reordered, self.backward = flat, reordered, backward
        self.pixels, self.channels = image.height * image.width, image.channels
        self.whole, self.max_parts = True, flat.shape[0]
        self.cost = 0.4 * flat.shape[0] * image.size

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.flat.shape[0], job.part, job.parts)
        cdef Grid flat, reordered
        cdef Index row
        for row in range(mine.start, mine.stop):
            flat = grid(&self.flat[row, 0], 1, self.pixels)
            reordered = grid(&self.reordered[row, 0], self.channels, 1)
            if self.backward:
                move(reordered, flat, self.pixels, self.channels)
            else:
                move(flat, reordered, self.pixels, self.channels)
