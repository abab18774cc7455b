# Convolution by Winograd's method: transform (see transforms.pxd), multiply, transform back.

from libc.math cimport INFINITY

from cnn_ext.conv.sweep cimport affordable_sums
from cnn_ext.conv.transforms cimport (
    POINTS, RUN, gather_column, gather_rows, rounding_noise, scatter,
)
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.product cimport empty_product, multiply, offsets, packed_size, panel_step
from cnn_ext.tile.tile cimport PANEL, RUN_STEPS, Product, share_product
from cnn_ext.vectors.max2x2 cimport beside, knock_out, largest_of, unless_rectified
from cnn_ext.vectors.simd cimport (
    LANES, at, less, load, magnitude, opaque, real, relu, splat, store, sums_at, vec, vmax, vselect,
)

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
        cdef real* target
        for panel in range(mine.start, mine.stop):
            self.pack_panel(panel, at(self.scratch, job))
            for v in range(size // LANES):
                target = &self.target[panel * size + v * LANES]
                if self.taps.shape[0] == 9:
                    scatter_kernel(at(self.scratch, job) + v * LANES, size, 3, target, plane)
                else:
                    scatter_kernel(at(self.scratch, job) + v * LANES, size, 5, target, plane)


cdef inline void scatter_kernel(const real* taps, Index tap_step, int kernel, real* planes,
                                Index plane) noexcept nogil:
    cdef const real* rows[5]
    cdef int i
    for i in range(kernel):
        rows[i] = taps + i * kernel * tap_step
    scatter(rows, 0, kernel, tap_step, kernel, 0, 1, planes, 0, plane)


# A tile's sample, and its first row and column of outputs.
cdef struct Place:
    Index sample, y, x

# Where one vector of a tile's outputs goes, and what is done to it first.
cdef struct Tile:
    real* corner
    Index pitch, line    # the steps to the next pixel and row
    Index rows, columns  # from the corner to the image's edges
    vec bias, noise
    bint rectify


cdef class Tiled(Op):
    """Cuts height × width outputs into square tiles, each over a 6×6 patch of `source`."""

    cdef Tensor source, target
    cdef Index height, width, top, left  # the last two are padding
    cdef int side  # of a tile
    cdef Index tiles_across, tiles
    cdef const real[::1] zeros  # a row of them

    def __init__(self, Tensor source, Tensor target, down, across, allocate):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.height, self.width = down.count, across.count
        self.top, self.left, self.side = -down.offsets[0], -across.offsets[0], 7 - len(down.taps)
        self.tiles_across = ceil_div(self.width, self.side)
        self.tiles = ceil_div(self.height, self.side) * self.tiles_across
        self.zeros = allocate(max(source.width * source.pitch, target.width * target.pitch))
        self.cost = <double>source.count * self.tiles / LANES * (
            20 * source.channels * target.pitch + 100 * (source.pitch + target.pitch))

    cdef void scatter_patches(self, const Job* job, Span tiles, Span channels, real* planes,
                              Index tile_step, Index plane) noexcept nogil:
        """Bᵀ d B, as [point][tile][channel]."""
        scatter_tiles(self, self.source, 6, job, tiles, channels, planes, tile_step, plane)


cdef inline Place place_of(Tiled op, Index tile) noexcept nogil:
    cdef Place place
    place.sample = tile // op.tiles
    place.y = tile % op.tiles // op.tiles_across * op.side
    place.x = tile % op.tiles % op.tiles_across * op.side
    return place


cdef inline void move_on(Tiled op, Place* place, Index tiles) noexcept nogil:
    """To the end of the row at most."""
    place.x += tiles * op.side
    if place.x >= op.width:
        place.x, place.y = 0, place.y + op.side
        if place.y >= op.height:
            place.y, place.sample = 0, place.sample + 1


cdef inline void scatter_tiles(Tiled op, Tensor tensor, int size, const Job* job, Span tiles,
                               Span channels, real* planes, Index tile_step,
                               Index plane) noexcept nogil:
    """Transform the tiles themselves or (size 6) their patches."""
    cdef const real* rows[6]
    cdef Place place = place_of(op, tiles.start)
    cdef Index top = op.top if size == 6 else 0, left = op.left if size == 6 else 0
    cdef Index line = tensor.width * tensor.pitch, remaining = tiles.stop - tiles.start, run, y, v
    cdef int i
    while remaining:
        run = min(remaining, <Index>RUN, (op.width - place.x + op.side - 1) >> (op.side // 2))
        for i in range(size):
            y, rows[i] = place.y - top + i, &op.zeros[0]
            if 0 <= y < tensor.height:
                rows[i] = at(tensor, job) + place.sample * tensor.size + y * line + channels.start
        for v in range((channels.stop - channels.start) // LANES):
            scatter(rows, place.x - left, tensor.width, tensor.pitch, size, op.side, run,
                    planes + v * LANES, tile_step, plane)
            for i in range(size):
                rows[i] += LANES
        planes += run * tile_step
        remaining -= run
        move_on(op, &place, run)


cdef class WinogradCorrelate(Tiled):
    """target = bias + the transformed weights swept over source, then ReLU if `rectify`.

    The forward pass always has a bias, if only of zeros. dx has none. `pooled` and `winners` are
    as in Filter.
    """

    cdef const real[::1] packed, bias
    cdef const Index[::1] channel_steps, source_rows, target_rows
    cdef Index block, source_plane, target_plane, patches_start
    cdef bint forward, rectify, pooled
    cdef Tensor winners

    def __init__(self, Tensor source, Tensor target, down, across, const real[::1] packed,
                 const real[::1] bias or None, bint rectify, bint pooled, Tensor winners or None,
                 allocate):
        super().__init__(source, target, down, across, allocate)
        self.packed, self.bias, self.forward, self.rectify = packed, bias, bias is not None, rectify
        self.pooled, self.winners = pooled, winners
        self.tensors = (source, target, winners or target)
        self.block = min(max(1584 // (source.pitch + target.pitch) // 6 * 6, 18), 66,
                         source.count * self.tiles)
        self.source_plane = plane_size(self.block * source.pitch)
        self.target_plane = plane_size(self.block * target.pitch)
        # The products overwrite patches that are used up, and so are still in cache.
        self.patches_start = self.target_plane + (POINTS - 1) * max(
            self.target_plane - self.source_plane, 0)
        self.scratch = Tensor(1, self.patches_start + POINTS * self.source_plane)
        self.channel_steps = offsets(source.channels, 1)
        self.source_rows = offsets(self.block, source.pitch)
        self.target_rows = offsets(self.block, target.pitch)
        self.grain = ceil_div(16, self.tiles)
        self.max_parts = max(self.tiles // 4, ceil_div(target.pitch, PANEL))

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine, columns, tiles, channels = share(self.source.pitch, 0, 1)
        cdef real* products = at(self.scratch, job)
        cdef real* patches = products + self.patches_start
        cdef Index count = job.count * self.tiles, blocks, block, _
        cdef Index source_plane = self.source_plane, target_plane = self.target_plane
        cdef Index weights_plane = plane_size(packed_size(self.source.channels, self.target.pitch))
        cdef Product p = empty_product()
        share_product(count, self.target.pitch, 4 * count >= self.target.pitch, job, &mine,
                      &columns)
        p.a_rows, p.a_steps = &self.source_rows[0], &self.channel_steps[0]
        p.c_rows, p.depth = &self.target_rows[0], self.source.channels
        p.columns, p.b_step = columns.stop - columns.start, panel_step(self.target.pitch)
        p.b_panel, p.in_runs = p.depth * p.b_step, p.depth % RUN_STEPS == 0
        blocks = ceil_div(mine.stop - mine.start, self.block)
        for block in range(blocks):
            tiles = share(mine.stop - mine.start, block, blocks)
            tiles.start += mine.start
            tiles.stop += mine.start
            self.scatter_patches(job, tiles, channels, patches, self.source.pitch,
                                 self.source_plane)
            p.rows = tiles.stop - tiles.start
            p.a, p.c = patches, products + columns.start
            p.b = &self.packed[columns.start // PANEL * p.b_panel]
            for _ in range(POINTS):
                multiply(&p)
                p.a, p.b, p.c = p.a + source_plane, p.b + weights_plane, p.c + target_plane
            if self.side == 4:
                gather_tiles(self, 4, job, tiles, columns, products)
            else:
                gather_tiles(self, 2, job, tiles, columns, products)


cdef inline void gather_tiles(WinogradCorrelate op, int side, const Job* job, Span tiles,
                              Span columns, const real* products) noexcept nogil:
    cdef Place place = place_of(op, tiles.start)
    cdef Index pitch = op.target.pitch, plane = op.target_plane, _, v, y, x
    cdef vec half[4 * 6]
    cdef real* corner
    cdef Tile t
    t.pitch, t.line, t.rectify = pitch, op.target.width * pitch, op.rectify
    for _ in range(tiles.start, tiles.stop):
        y, x = place.y >> op.pooled, place.x >> op.pooled
        corner = at(op.target, job) + place.sample * op.target.size + y * t.line + x * pitch
        t.rows, t.columns = op.target.height - y, op.target.width - x
        for v in range(columns.start // LANES, columns.stop // LANES):
            t.corner = corner + v * LANES
            gather_rows(products + v * LANES, plane, side, half)
            if not op.forward:
                store_tile(&t, half, side, False)
                continue
            t.bias, t.noise = load(&op.bias[v * LANES]), rounding_noise(products + v * LANES, plane)
            if not op.pooled:
                store_tile(&t, half, side, True)
            elif op.winners is None:
                pool_tile(&t, half, side, NULL, False)
            else:
                pool_tile(&t, half, side, beside(op.winners, op.target, t.corner, job), True)
        products += pitch
        move_on(op, &place, 1)


cdef inline vec above(vec noise, vec y) noexcept nogil:
    return vselect(less(magnitude(y), noise), splat(0), y)


cdef inline void store_tile(const Tile* t, const vec* half, int side, bint forward) noexcept nogil:
    cdef vec y[4]
    cdef Index column
    cdef int i
    for column in range(min(t.columns, <Index>side)):
        gather_column(half, column, side, y)
        for i in range(side):
            if forward:
                y[i] = above(t.noise, y[i]) + t.bias
                if t.rectify:
                    y[i] = relu(y[i])
            if i == 0 or i < t.rows:
                store(t.corner + column * t.pitch + i * t.line, y[i])


cdef inline void pool_tile(const Tile* t, const vec* half, int side, real* winners,
                           bint training) noexcept nogil:
    """Adding the bias keeps the order of a window's values, so it can wait for the largest."""
    cdef vec left[4]
    cdef vec right[4]
    cdef vec best, winner, floor = splat(0 if t.rectify else -INFINITY)
    cdef Index column, out
    cdef int i
    for column in range(min(t.columns, <Index>side // 2)):
        gather_column(half, 2 * column, side, left)
        gather_column(half, 2 * column + 1, side, right)
        for i in range(0, side, 2):
            if i and t.rows == 1:
                break
            out = column * t.pitch + i // 2 * t.line
            if training:
                best = t.bias + knock_out(
                    above(t.noise, left[i]), above(t.noise, right[i]),
                    above(t.noise, left[i + 1]), above(t.noise, right[i + 1]), &winner)
                store(winners + out, unless_rectified(t.rectify, best, winner))
            else:
                best = t.bias + above(
                    t.noise, largest_of(left[i], right[i], left[i + 1], right[i + 1]))
            store(t.corner + out, vmax(floor, best))


cdef class WinogradWeightGradient(Tiled):
    """Partial sums of dg, as [tap][in channel][out channel]."""

    cdef const Index[::1] channel_rows, tile_steps, product_rows
    cdef Index inputs, outputs  # channels of one block
    cdef Index source_plane, target_plane, product_plane

    def __init__(self, Tensor x, Tensor dy, down, across, allocate):
        super().__init__(x, dy, down, across, allocate)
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
        self.sums = Tensor(0, dy.channels, (7 - self.side) ** 2 * x.channels, 1, dy.pitch)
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
    cdef vec half[5 * 6]
    cdef vec dg[5]
    cdef int i, j
    for row in range(rows):
        for v in range((outputs.stop - outputs.start) // LANES):
            gather_rows(products + row * op.outputs + v * LANES, op.product_plane, kernel, half)
            for j in range(kernel):
                gather_column(half, j, kernel, dg)
                sums = (sums_at(op.sums, job) + (first + row) * pitch + outputs.start + v * LANES
                        + j * tap_step)
                for i in range(kernel):
                    if not job.fresh:
                        dg[i] = dg[i] + load(sums)
                    store(sums, dg[i])
                    sums = opaque(sums + kernel * tap_step)
