# Convolution by Winograd's method: transform (see transforms.pxd), multiply, transform back.

from libc.math cimport INFINITY
from libc.string cimport memset

from cnn_ext.conv.epilogue cimport Epilogue, beside, finish_at
from cnn_ext.conv.sweep cimport affordable_sums
from cnn_ext.conv.tiling cimport (
    Image, Place, Planes, Slots, Tiled, image_of, is_far, kind_of, move_on, needing, place_of,
    plane_size, slots_of, take,
)
from cnn_ext.conv.transforms cimport restore_column, restore_rows, rounding_noise, tall
from cnn_ext.engine cimport Index, Job, Span, Tensor, ceil_div, share
from cnn_ext.tile.packing cimport PackWeights
from cnn_ext.tile.product cimport empty_product, multiply, offsets, packed_size, panel_step
from cnn_ext.tile.tile cimport (
    PANEL, RUN_STEPS, Finish, Product, Range, finished, share_product,
)
from cnn_ext.vectors.bfloat16 cimport pair_rows
from cnn_ext.vectors.max2x2 cimport knock_out, largest_of, unless_rectified
from cnn_ext.vectors.simd cimport (
    LANES, at, claim, fetch, less, load, magnitude, real, splat, store, sums_at, vec, vmax, vselect,
    whole_vectors,
)

cpdef enum:
    BLOCK_TILES = 66  # the most that share one reading of the weights

cdef enum:
    BLOCK_REALS = 57024  # of the transformed tiles that are multiplied at once
    NEAR_WEIGHTS = 160_000  # these fit the level-2 cache beside them
    NEAR_SUMS = 50_000  # larger sets of partial sums come back from main memory
    GRADIENT_POINTS = 3600  # of the tiles that are summed before their transform is undone

# Where one vector of a tile's outputs goes, and what is done to it first.
cdef struct Tile:
    real* corner
    Index pitch, line    # the steps to the next pixel and row
    Index rows, columns  # of its outputs
    vec bias, noise
    Finish finish


cdef class WinogradCorrelate(Tiled):
    """target = the epilogue of the transformed weights swept over source."""

    cdef PackWeights weights
    cdef const Index[::1] channel_steps, source_rows, target_rows
    cdef Index inputs  # channels of one band of the weights
    cdef Index block, source_step, target_step, source_plane, target_plane
    cdef Index patches_start, panel_start  # in `scratch`, after the products
    cdef Index band_step  # between the patches of two bands, if several panels will read them
    cdef Epilogue epilogue
    cdef bint bare  # the sums are stored as they are, as for dx

    def __init__(self, Tensor source, Tensor target, down, across, int patch, only_axis,
                 PackWeights weights, Epilogue epilogue or None, allocate):
        super().__init__(source, target, down, across, patch, only_axis, weights.bfloat16, allocate)
        self.weights, self.epilogue, self.bare = weights, epilogue or Epilogue(), epilogue is None
        self.tensors += self.epilogue.tensors
        self.inputs = min(whole_vectors(weights.band << self.bfloat16), source.pitch)
        self.source_step, self.target_step = self.inputs >> self.bfloat16, target.pitch
        # Weights that come from afar should serve many tiles, and those packed on demand all.
        fewest = 18 if weights.size <= NEAR_WEIGHTS else BLOCK_TILES
        fitting = BLOCK_REALS // (self.points * (self.source_step + target.pitch)) // 6 * 6
        self.block = min(max(fitting, fewest), BLOCK_TILES, source.count * self.tiles)
        self.grain = ceil_div(16 if fewest == 18 else 32, self.tiles)
        if weights.on_demand:
            self.block, self.grain = source.count * self.tiles, source.count
            self.target_step = PANEL
        self.source_plane = plane_size(self.block * self.source_step)
        self.target_plane = plane_size(self.block * self.target_step)
        self.band_step = weights.on_demand * self.points * self.source_plane
        self.patches_start = self.points * self.target_plane
        if weights.bands == 1 and not weights.on_demand:
            # The products overwrite patches that are used up, and so are still in cache.
            self.patches_start -= (self.points - 1) * min(self.target_plane, self.source_plane)
        self.panel_start = (self.patches_start + (weights.bands - 1) * self.band_step
                            + self.points * self.source_plane)
        self.scratch = Tensor(
            1, self.panel_start + weights.on_demand * (weights.band_size + weights.room))
        self.channel_steps = offsets(weights.band, 1)
        self.source_rows = offsets(self.block, self.source_step)
        self.target_rows = offsets(self.block, self.target_step)
        self.max_parts = max(self.tiles // 4, ceil_div(target.pitch, PANEL))

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine, columns, tiles, some
        cdef Slots slots
        cdef Index count = job.count * self.tiles, blocks, block, band
        share_product(count, self.target.pitch,
                      4 * count >= self.target.pitch and not self.weights.on_demand, job, &mine,
                      &columns)
        blocks = ceil_div(mine.stop - mine.start, self.block)
        for block in range(blocks):
            tiles, some = share(mine.stop - mine.start, block, blocks), Span(0, columns.start)
            tiles.start += mine.start
            tiles.stop += mine.start
            slots = slots_of(self, tiles)
            while some.stop < columns.stop:
                some = self.weights.next_columns(some, columns)
                for band in range(self.weights.bands):
                    self.add_band(job, band, tiles, slots, some, some.start == columns.start,
                                  block == 0)
                if self.flat:
                    restore_tiles(self, 4, 6, True, job, tiles, slots, some)
                elif self.patch == 4:
                    restore_tiles(self, 2, 4, False, job, tiles, slots, some)
                else:
                    restore_tiles(self, 4, 6, False, job, tiles, slots, some)

    cdef void add_band(self, const Job* job, Index band, Span tiles, Slots slots, Span columns,
                       bint transform, bint first_block) noexcept nogil:
        """Some in channels of one piece. Unless `transform`, their patches are there already."""
        cdef real* products = at(self.scratch, job)
        cdef Planes patches = Planes(products + self.patches_start + band * self.band_step,
                                     self.source_step, self.source_plane)
        cdef Index each = self.weights.bands // self.origins.shape[0], point
        cdef Index first = band % each * self.inputs
        cdef Index plane = plane_size(self.weights.band * panel_step(self.target.pitch))
        cdef const Index* used = &self.used[band // each, 0]
        cdef const real* weights
        cdef Span rows
        cdef Product p = empty_product()
        if transform:
            self.transform_source(job, tiles, slots, band // each,
                                  Span(first, min(first + self.inputs, self.source.pitch)), patches,
                                  self.bfloat16)
        weights = self.weights.ready(columns.start // PANEL, band, products + self.panel_start)
        p.a_rows, p.a_steps = &self.source_rows[0], &self.channel_steps[0]
        p.b_step, p.b_panel = panel_step(self.target.pitch), self.weights.panel_size
        p.c_rows, p.bfloat16, p.accumulate = &self.target_rows[0], self.bfloat16, band > 0
        p.columns = columns.stop - columns.start
        p.depth = min(self.inputs, self.source.channels - first) >> self.bfloat16
        p.in_runs = p.depth % RUN_STEPS == 0
        p.far_b = (first_block or self.weights.size > NEAR_WEIGHTS) and not self.weights.on_demand
        for point in range(self.points):
            rows = needing(self, &slots, point)
            p.a = patches.data + point * patches.plane + rows.start * self.source_step
            p.c = products + point * self.target_plane + rows.start * self.target_step
            p.rows = rows.stop - rows.start
            if point == used[0]:
                p.b, used = weights + point * plane, used + 1
                p.wanted = Range(weights + used[0] * plane, plane if p.far_b else 0)
                if self.weights.on_demand:
                    p.wanted = Range(patches.data + used[0] * patches.plane, patches.plane)
                multiply(&p)
            elif not p.accumulate:
                memset(p.c, 0, p.rows * self.target_step * sizeof(real))


cdef inline void restore_tiles(WinogradCorrelate op, int side, int patch, bint flat, const Job* job,
                               Span tiles, Slots slots, Span columns) noexcept nogil:
    cdef const real* products
    cdef Place place = place_of(op, tiles.start)
    cdef Image image = image_of(op, op.target)
    cdef Index plane = op.target_plane, _, v, y, x
    cdef bint pooled = op.epilogue.pooled and not flat
    cdef vec half[4 * 6]
    cdef real* corner
    cdef Tile t
    cdef bint far = is_far(op.target) and not pooled
    t.pitch = op.across.spread * op.across.stride * image.pitch
    t.line = op.down.spread * op.down.stride * image.line
    for _ in range(tiles.start, tiles.stop):
        products = (at(op.scratch, job) - columns.start
                    + take(&slots, kind_of(op, place.row, place.column), 1) * op.target_step)
        y, x = op.ys[place.row, 0], op.xs[place.column, 0]
        t.rows, t.columns = op.ys[place.row, 1] >> pooled, op.xs[place.column, 1] >> pooled
        y, x = op.down.first + y * op.down.stride, op.across.first + x * op.across.stride
        corner = (at(op.target, job) + place.sample * op.target.size
                  + (y >> pooled) * image.line + (x >> pooled) * image.pitch)
        t.finish = finish_at(op.epilogue, op.target, corner + columns.start, 0, job)
        for v in range(columns.start // LANES, columns.stop // LANES):
            t.corner = corner + v * LANES
            if far:
                prefetch_next(&t, side, flat)
            restore_rows(products + v * LANES, plane, side, patch, flat, half)
            if op.bare:
                store_tile(&t, half, side, patch, flat, True)
                continue
            t.bias = load(t.finish.bias + v * LANES) if t.finish.bias else splat(0)
            t.noise = splat(0)
            if patch == 6:
                t.noise = rounding_noise(products + v * LANES, plane, flat,
                                         t.rows << pooled == side, t.columns << pooled == side)
            if not pooled:
                store_tile(&t, half, side, patch, flat, False)
            elif op.epilogue.argmax is None:
                pool_tile(&t, half, side, patch, NULL, False)
            else:
                pool_tile(&t, half, side, patch,
                          beside(op.epilogue.argmax, op.target, t.corner, job), True)
            if t.finish.addend:
                t.finish.addend += LANES
        for y in range(t.rows if op.epilogue.late else 0):
            op.epilogue.run_late(corner + y * t.line, t.columns, t.pitch, columns)
        move_on(op, &place, 1)


cdef inline void prefetch_next(const Tile* t, int side, bint flat) noexcept nogil:
    cdef Index offset = side * t.pitch
    cdef int _, column
    for _ in range(tall(side, flat)):
        for column in range(side):
            claim(t.corner + offset + column * t.pitch)
            if t.finish.addend:
                fetch(t.finish.addend + offset + column * t.pitch)
        offset += t.line


cdef inline vec above(vec noise, vec y) noexcept nogil:
    return vselect(less(magnitude(y), noise), splat(0), y)


cdef inline void store_tile(const Tile* t, const vec* half, int side, int patch, bint flat,
                            bint bare) noexcept nogil:
    cdef vec y[4]
    cdef Index offset
    cdef int column, i
    for column in range(side):
        if column == t.columns:
            return
        restore_column(half, column, side, tall(patch, flat), y)
        for i in range(tall(side, flat)):
            if i == 0 or i < t.rows:
                offset = column * t.pitch + i * t.line
                if not bare:
                    y[i] = above(t.noise, y[i]) if patch == 6 else y[i]
                    y[i] = finished(&t.finish, y[i] + t.bias, offset)
                store(t.corner + offset, y[i])


cdef inline void pool_tile(const Tile* t, const vec* half, int side, int patch, real* winners,
                           bint training) noexcept nogil:
    """Adding the bias keeps the order of a window's values, so it can wait for the largest."""
    cdef vec left[4]
    cdef vec right[4]
    cdef vec best, winner, floor = splat(0 if t.finish.clamps else -INFINITY)
    cdef Index column, out
    cdef int i
    for column in range(min(t.columns, <Index>side // 2)):
        restore_column(half, 2 * column, side, patch, left)
        restore_column(half, 2 * column + 1, side, patch, right)
        for i in range(0, side, 2):
            if i and t.rows == 1:
                break
            out = column * t.pitch + i // 2 * t.line
            if training:
                best = t.bias + knock_out(
                    above(t.noise, left[i]), above(t.noise, right[i]),
                    above(t.noise, left[i + 1]), above(t.noise, right[i + 1]), &winner)
                store(winners + out, unless_rectified(t.finish.clamps, best, winner))
            else:
                best = t.bias + above(
                    t.noise, largest_of(left[i], right[i], left[i + 1], right[i + 1]))
            store(t.corner + out, vmax(floor, best))


cdef class WinogradWeightGradient(Tiled):
    """Partial sums of dg, as [tap][in channel][out channel]. In bfloat16, tiles are paired.

    A block of tiles is transformed once, in bands of channels. Each pair of bands is then
    multiplied and restored by itself, so that its products stay in cache.
    """

    cdef const Index[::1] taps, channel_rows, tile_steps, product_rows
    cdef Index inputs, outputs  # channels of one band
    cdef Index block, source_plane, target_plane, product_plane, band_step

    def __init__(self, Tensor x, Tensor dy, down, across, int patch, only_axis,
                 const Index[::1] taps, bint bfloat16, allocate):
        super().__init__(x, dy, down, across, patch, only_axis, bfloat16, allocate)
        self.taps = taps  # as WinogradWeights takes them
        self.inputs, self.outputs = min(x.pitch, 32), min(dy.pitch, 64)
        self.block = min(GRADIENT_POINTS // max(self.points, 16) << bfloat16, x.count * self.tiles)
        self.source_plane = plane_size(self.block * self.inputs)
        self.target_plane = plane_size(packed_size(self.block, self.outputs))
        self.product_plane = plane_size(self.inputs * self.outputs)
        bands = len(self.origins) * ceil_div(x.channels, self.inputs)
        self.band_step = self.source_plane * (dy.pitch > self.outputs)  # else each is used once
        self.scratch = Tensor(self.points, self.product_plane + self.target_plane
                              + self.source_plane + (bands - 1) * self.band_step)
        self.channel_rows = offsets(self.inputs, 1)
        self.tile_steps = offsets(self.block, self.inputs)
        self.product_rows = offsets(self.inputs, self.outputs)
        self.sums = Tensor(0, dy.channels, len(down.taps) * len(across.taps) * x.channels, 1,
                           dy.pitch)
        sets = affordable_sums(self.sums.size, x.count * self.tiles,
                               64 if self.sums.size <= NEAR_SUMS else 192)
        self.grain = ceil_div(x.count, sets)
        self.max_parts = max(1, sets // x.count)
        self.max_blocks = max(bands, ceil_div(dy.pitch, self.outputs))

    cdef void run(self, const Job* job) noexcept nogil:
        """Jobs share out the bands of x or of dy, whichever has more."""
        cdef Index down = self.origins.shape[0] * ceil_div(self.source.channels, self.inputs)
        cdef Index across = ceil_div(self.target.pitch, self.outputs), blocks, block
        cdef Span mine = share(job.count * self.tiles, job.part, job.parts), tiles
        blocks = ceil_div(mine.stop - mine.start, self.block)
        for block in range(blocks):
            tiles = share(mine.stop - mine.start, block, blocks)
            self.add_block(job, Span(mine.start + tiles.start, mine.start + tiles.stop),
                           share(down, job.block, job.blocks if down >= across else 1),
                           share(across, job.block, 1 if down >= across else job.blocks),
                           job.fresh and block == 0)

    cdef void add_block(self, const Job* job, Span tiles, Span down, Span across,
                        bint fresh) noexcept nogil:
        cdef real* products = at(self.scratch, job)
        cdef Planes dy = Planes(products + self.points * self.product_plane,
                                panel_step(self.outputs), self.target_plane)
        cdef Planes x = Planes(NULL, self.inputs, self.source_plane)
        cdef Index count = tiles.stop - tiles.start, i, j, k, piece, point
        cdef Index each = ceil_div(self.source.channels, self.inputs)
        cdef Slots slots = slots_of(self, tiles)
        cdef Span inputs, outputs, some
        cdef Product p = empty_product()
        p.a_rows, p.a_steps = &self.channel_rows[0], &self.tile_steps[0]
        p.c_rows, p.b_step, p.bfloat16 = &self.product_rows[0], dy.tile_step, self.bfloat16
        p.b_panel = count * dy.tile_step
        for j in range(across.start, across.stop):
            outputs = Span(j * self.outputs, min((j + 1) * self.outputs, self.target.pitch))
            self.fill_panels(job, tiles, slots, outputs, dy)
            for i in range(down.start, down.stop):
                piece, inputs.start = i // each, i % each * self.inputs
                inputs.stop = min(inputs.start + self.inputs, self.source.pitch)
                x.data = dy.data + self.points * (dy.plane + (i - down.start) * self.band_step)
                if j == across.start:
                    self.transform_source(job, tiles, slots, piece, inputs, x, False)
                p.rows = min(inputs.stop, self.source.channels) - inputs.start
                p.columns = outputs.stop - outputs.start
                for k in range(self.points):
                    point = self.used[piece, k]
                    if point == self.points:
                        break
                    some = needing(self, &slots, point)
                    p.a = x.data + point * x.plane + some.start * x.tile_step
                    p.b = dy.data + point * dy.plane + some.start * dy.tile_step
                    p.depth = (some.stop - some.start + self.bfloat16) >> self.bfloat16
                    p.c = products + point * self.product_plane
                    if self.bfloat16 and j == across.start:
                        pair_halves(x, point, some)
                    p.wanted = Range(x.data + (point + 1) * x.plane, x.plane * (j > across.start))
                    multiply(&p)
                inputs.stop = inputs.start + p.rows
                if self.flat:
                    restore_weights(self, 6, True, job, piece, inputs, outputs, fresh)
                elif self.patch == 4:
                    restore_weights(self, 4, False, job, piece, inputs, outputs, fresh)
                else:
                    restore_weights(self, 6, False, job, piece, inputs, outputs, fresh)

    cdef void fill_panels(self, const Job* job, Span tiles, Slots slots, Span outputs,
                          Planes dy) noexcept nogil:
        """Transforms a band of dy into panels of B."""
        cdef Index count = tiles.stop - tiles.start, first = outputs.start, k
        while first < outputs.stop:
            self.transform_target(job, tiles, slots, Span(first, min(first + PANEL, outputs.stop)),
                                  dy)
            for k in range(self.points if self.bfloat16 else 0):
                pair_halves(dy, k, needing(self, &slots, k))
            first, dy.data = first + PANEL, dy.data + count * dy.tile_step


cdef inline void pair_halves(Planes planes, Index point, Span slots) noexcept nogil:
    cdef Index step = planes.tile_step, count = slots.stop - slots.start, half = (count + 1) // 2
    cdef real* tiles = planes.data + point * planes.plane + slots.start * step
    pair_rows(tiles, tiles + half * step, tiles, half * step, (count - half) * step)


cdef inline void restore_weights(WinogradWeightGradient op, int patch, bint flat, const Job* job,
                                 Index piece, Span inputs, Span outputs,
                                 bint fresh) noexcept nogil:
    """The points that were not worked out only reach taps that the kernel does not have."""
    cdef const real* products = at(op.scratch, job)
    cdef const Index* taps = &op.taps[3 * tall(3, flat) * piece]
    cdef Index pitch = op.sums.pitch, tap_step = op.source.channels * pitch, row, v
    cdef real* sums
    cdef real* tap
    cdef vec half[3 * 6]
    cdef vec dg[3]
    cdef int i, j
    for row in range(inputs.stop - inputs.start):
        for v in range((outputs.stop - outputs.start) // LANES):
            restore_rows(products + row * op.outputs + v * LANES, op.product_plane, 3, patch, flat,
                         half)
            sums = sums_at(op.sums, job) + (inputs.start + row) * pitch + outputs.start + v * LANES
            for j in range(3):
                restore_column(half, j, 3, tall(patch, flat), dg)
                for i in range(tall(3, flat)):
                    if taps[3 * i + j] >= 0:
                        tap = sums + taps[3 * i + j] * tap_step
                        claim(tap + 2 * pitch)
                        store(tap, dg[i] if fresh else dg[i] + load(tap))
