# Convolution by Winograd's method: transform (see transforms.pxd), multiply, transform back.

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.simd cimport (
    LANES, at, less, load, magnitude, opaque, real, relu, splat, store, sums_at, vec, vselect,
)
from cnn_ext.tile cimport PANEL, Product, share_product
from cnn_ext.transforms cimport POINTS, gather, rounding_noise, scatter

cdef enum:
    GRADIENT_CHANNELS = 64  # the side of a block of weights whose gradient is summed at once
    GRADIENT_TILES = 32


cdef inline Index plane_size(Index reals) noexcept nogil:
    """An odd number of cache lines, so that the 36 planes do not evict each other."""
    return (ceil_div(reals, 16) | 1) * 16


cdef class WinogradWeights(PackWeights):
    """G g Gᵀ, as [point][panel][channel][column]."""

    cdef Index packed_reals(self):
        self.scratch = Tensor(1, self.taps.shape[0] * self.depth * panel_step(self.columns))
        return POINTS * plane_size(packed_size(self.depth, self.columns))

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_parts, job.part, job.parts)
        cdef Index size = self.depth * panel_step(self.columns), panel, v
        cdef Index plane = plane_size(packed_size(self.depth, self.columns))
        cdef const real* taps[25]
        cdef real* target
        for v in range(self.taps.shape[0]):
            taps[v] = at(self.scratch, job) + v * size
        for panel in range(mine.start, mine.stop):
            self.pack_panel(panel, at(self.scratch, job))
            for v in range(size // LANES):
                target = &self.target[panel * size + v * LANES]
                if self.taps.shape[0] == 9:
                    scatter(taps, v * LANES, 3, target, plane)
                else:
                    scatter(taps, v * LANES, 5, target, plane)


cdef class Tiled(Op):
    """Cuts `target` into square tiles, each over a 6×6 patch of `source`."""

    cdef Tensor source, target
    cdef Index top, left  # padding
    cdef int side  # of a tile
    cdef Index tiles_across, tiles
    cdef const real[::1] zeros

    def __init__(self, Tensor source, Tensor target, int kernel, Index top, Index left, allocate):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.top, self.left, self.side = top, left, 7 - kernel
        self.tiles_across = ceil_div(target.width, self.side)
        self.tiles = ceil_div(target.height, self.side) * self.tiles_across
        self.zeros = allocate(max(source.pitch, target.pitch))
        self.cost = <double>source.count * self.tiles / LANES * (
            20 * source.channels * target.pitch + 100 * (source.pitch + target.pitch))

    cdef void scatter_patches(self, const Job* job, Span tiles, Span channels, real* planes,
                              Index tile_step, Index plane) noexcept nogil:
        """Bᵀ d B, as [point][tile][channel]."""
        scatter_tiles(self, self.source, 6, job, tiles, channels, planes, tile_step, plane)


cdef inline void locate(Tiled op, Tensor tensor, int size, const Job* job, Index tile,
                        const real* outside, const real** pixels) noexcept nogil:
    """Point at each pixel of a tile or (size 6) its patch, or else at `outside`."""
    cdef Index within = tile % op.tiles, pitch = tensor.pitch, width = tensor.width
    cdef Index y = within // op.tiles_across * op.side - (op.top if size == 6 else 0)
    cdef Index x = within % op.tiles_across * op.side - (op.left if size == 6 else 0)
    cdef const real* sample = at(tensor, job) + tile // op.tiles * tensor.size
    cdef int i, j
    cdef const real* row
    if y >= 0 and x >= 0 and y + size <= tensor.height and x + size <= width:
        for i in range(size):
            for j in range(size):
                pixels[i * size + j] = sample + ((y + i) * width + x + j) * pitch
        return
    for i in range(size * size):
        pixels[i] = outside
    for i in range(max(-y, 0), min(tensor.height - y, size)):
        row = sample + (y + i) * width * pitch
        for j in range(size):
            if 0 <= x + j < width:
                pixels[i * size + j] = row + (x + j) * pitch


cdef inline void scatter_tiles(Tiled op, Tensor tensor, int size, const Job* job, Span tiles,
                               Span channels, real* planes, Index tile_step,
                               Index plane) noexcept nogil:
    cdef const real* pixels[POINTS]
    cdef Index tile, v
    for tile in range(tiles.start, tiles.stop):
        locate(op, tensor, size, job, tile, &op.zeros[0], pixels)
        for v in range((channels.stop - channels.start) // LANES):
            scatter(pixels, channels.start + v * LANES, size, planes + v * LANES, plane)
        planes += tile_step


cdef class WinogradCorrelate(Tiled):
    """target = bias + the transformed weights swept over source, then ReLU if `rectify`.

    The forward pass always has a bias, if only of zeros. dx has none.
    """

    cdef const real[::1] packed, bias
    cdef const Index[::1] channel_steps, source_rows, target_rows
    cdef Index block, source_plane, target_plane
    cdef bint forward, rectify

    def __init__(self, Tensor source, Tensor target, int kernel, Index top, Index left,
                 const real[::1] packed, const real[::1] bias, bint rectify, allocate):
        super().__init__(source, target, kernel, top, left, allocate)
        self.packed, self.bias, self.forward, self.rectify = packed, bias, bias is not None, rectify
        self.block = min(max(1536 // (source.pitch + target.pitch) // 6 * 6, 18), 48)
        self.source_plane = plane_size(self.block * source.pitch)
        self.target_plane = plane_size(self.block * target.pitch)
        self.scratch = Tensor(1, POINTS * (self.source_plane + self.target_plane) + target.pitch)
        self.channel_steps = offsets(source.channels, 1)
        self.source_rows = offsets(self.block, source.pitch)
        self.target_rows = offsets(self.block, target.pitch)
        self.grain = ceil_div(16, self.tiles)
        self.max_parts = max(self.tiles // 4, ceil_div(target.pitch, PANEL))

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine, columns, tiles, channels = share(self.source.pitch, 0, 1)
        cdef real* patches = at(self.scratch, job)
        cdef real* products = patches + POINTS * self.source_plane
        cdef Index count = job.count * self.tiles, blocks, block, point
        cdef Index weights_plane = plane_size(packed_size(self.source.channels, self.target.pitch))
        cdef Product p = empty_product()
        share_product(count, self.target.pitch, 4 * count >= self.target.pitch, job, &mine,
                      &columns)
        p.a_rows, p.a_steps = &self.source_rows[0], &self.channel_steps[0]
        p.c_rows, p.depth = &self.target_rows[0], self.source.channels
        p.columns, p.b_step = columns.stop - columns.start, panel_step(self.target.pitch)
        p.b_panel = p.depth * p.b_step
        blocks = ceil_div(mine.stop - mine.start, self.block)
        for block in range(blocks):
            tiles = share(mine.stop - mine.start, block, blocks)
            tiles.start += mine.start
            tiles.stop += mine.start
            self.scatter_patches(job, tiles, channels, patches, self.source.pitch,
                                 self.source_plane)
            p.rows = tiles.stop - tiles.start
            for point in range(POINTS):
                p.a = patches + point * self.source_plane
                p.b = &self.packed[point * weights_plane + columns.start // PANEL * p.b_panel]
                p.c = products + point * self.target_plane + columns.start
                multiply(&p)
            if self.side == 4:
                gather_tiles(self, 4, job, tiles, columns, products)
            else:
                gather_tiles(self, 2, job, tiles, columns, products)


cdef inline void gather_tiles(WinogradCorrelate op, int side, const Job* job, Span tiles,
                              Span columns, real* products) noexcept nogil:
    cdef Index plane = op.target_plane, tile, v
    cdef const real* discard = products + POINTS * plane
    cdef const real* pixels[16]
    cdef vec y[16]
    cdef vec bias, noise
    cdef int i
    for tile in range(tiles.start, tiles.stop):
        locate(op, op.target, side, job, tile, discard, pixels)
        for v in range(columns.start // LANES, columns.stop // LANES):
            gather(products + v * LANES, plane, side, y)
            if op.forward:
                bias, noise = load(&op.bias[v * LANES]), rounding_noise(products + v * LANES, plane)
                for i in range(side * side):
                    y[i] = vselect(less(magnitude(y[i]), noise), splat(0), y[i]) + bias
            if op.rectify:
                for i in range(side * side):
                    y[i] = relu(y[i])
            for i in range(side * side):
                store(<real*>pixels[i] + v * LANES, y[i])
        products += op.target.pitch


cdef class WinogradWeightGradient(Tiled):
    """Partial sums of dg, as [tap][in channel][out channel]."""

    cdef const Index[::1] channel_rows, tile_steps, product_rows
    cdef Index inputs, outputs  # channels of one block
    cdef Index source_plane, target_plane, product_plane

    def __init__(self, Tensor x, Tensor dy, int kernel, Index top, Index left, allocate):
        super().__init__(x, dy, kernel, top, left, allocate)
        self.inputs = min(x.pitch, <Index>GRADIENT_CHANNELS // 2)
        self.outputs = min(dy.pitch, <Index>GRADIENT_CHANNELS)
        self.source_plane = plane_size(GRADIENT_TILES * self.inputs)
        self.target_plane = plane_size(GRADIENT_TILES * self.outputs)
        self.product_plane = plane_size(self.inputs * self.outputs)
        self.scratch = Tensor(
            1, POINTS * (self.source_plane + self.target_plane + self.product_plane))
        self.channel_rows = offsets(self.inputs, 1)
        self.tile_steps = offsets(GRADIENT_TILES, self.inputs)
        self.product_rows = offsets(self.inputs, self.outputs)
        self.sums = Tensor(0, dy.channels, kernel * kernel * x.channels, 1, dy.pitch)
        sets = affordable_sums(self.sums.size, x.count * self.tiles, 64)
        self.grain = ceil_div(x.count, sets)
        self.max_parts = max(1, sets // x.count)
        self.max_blocks = ceil_div(x.channels, self.inputs) * ceil_div(dy.pitch, self.outputs)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_blocks, job.block, job.blocks), inputs, outputs
        cdef Index across = ceil_div(self.target.pitch, self.outputs), block
        for block in range(mine.start, mine.stop):
            inputs.start = block // across * self.inputs
            outputs.start = block % across * self.outputs
            inputs.stop = min(inputs.start + self.inputs, self.source.pitch)
            outputs.stop = min(outputs.start + self.outputs, self.target.pitch)
            self.run_block(job, inputs, outputs)

    cdef void run_block(self, const Job* job, Span inputs, Span outputs) noexcept nogil:
        cdef Span mine = share(job.count * self.tiles, job.part, job.parts), tiles
        cdef real* patches = at(self.scratch, job)
        cdef real* gradients = patches + POINTS * self.source_plane
        cdef real* products = gradients + POINTS * self.target_plane
        cdef Index point
        cdef Product p = empty_product()
        p.a_rows, p.a_steps = &self.channel_rows[0], &self.tile_steps[0]
        p.c_rows, p.b_step = &self.product_rows[0], self.outputs
        p.rows = min(inputs.stop, self.source.channels) - inputs.start
        p.columns = outputs.stop - outputs.start
        tiles.stop = mine.start
        while tiles.stop < mine.stop:
            tiles.start, tiles.stop = tiles.stop, min(tiles.stop + GRADIENT_TILES, mine.stop)
            self.scatter_patches(job, tiles, inputs, patches, self.inputs, self.source_plane)
            if self.side == 4:
                scatter_tiles(self, self.target, 4, job, tiles, outputs, gradients, self.outputs,
                              self.target_plane)
            else:
                scatter_tiles(self, self.target, 2, job, tiles, outputs, gradients, self.outputs,
                              self.target_plane)
            p.depth, p.accumulate = tiles.stop - tiles.start, tiles.start > mine.start
            for point in range(POINTS):
                p.a = patches + point * self.source_plane
                p.b = gradients + point * self.target_plane
                p.c = products + point * self.product_plane
                multiply(&p)
        if self.side == 4:
            gather_weights(self, 3, job, products, inputs.start, p.rows, outputs)
        else:
            gather_weights(self, 5, job, products, inputs.start, p.rows, outputs)


cdef inline void gather_weights(WinogradWeightGradient op, int kernel, const Job* job,
                                const real* products, Index first, Index rows,
                                Span outputs) noexcept nogil:
    cdef Index pitch = op.sums.pitch, tap_step = op.source.channels * pitch, row, v
    cdef real* sums
    cdef vec dg[25]
    cdef int tap
    for row in range(rows):
        for v in range((outputs.stop - outputs.start) // LANES):
            gather(products + row * op.outputs + v * LANES, op.product_plane, kernel, dg)
            sums = sums_at(op.sums, job) + (first + row) * pitch + outputs.start + v * LANES
            for tap in range(kernel * kernel):
                if not job.fresh:
                    dg[tap] = dg[tap] + load(sums)
                store(sums, dg[tap])
                sums = opaque(sums + tap_step)
