# Winograd's F(4×4, 3×3): a 3×3 convolution at stride 1 with a quarter of the multiplications.
#
# A 4×4 tile of outputs needs a 6×6 patch d of inputs. With g the 3×3 weights,
#
#     y = Aᵀ [ (G g Gᵀ) * (Bᵀ d B) ] A        dg = Gᵀ [ (Bᵀ d B) * (A dy Aᵀ) ] G
#
# where * multiplies 36 pairs of numbers. Summed over channels (for y) or tiles (for dg), that is
# 36 matrix products. dx is the forward pass again, with the weights mirrored and transposed.
# The polynomials are evaluated at 0, ±a, ±b and infinity, with a = 1/√2 and b = √2. These points
# keep every coefficient near 1, and so the rounding error small.

from libc.math cimport M_SQRT1_2, M_SQRT2

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.simd cimport (
    LANES, at, less, load, magnitude, real, relu, splat, store, sums_at, vec, vfma, vmax, vselect,
)
from cnn_ext.tile cimport PANEL, Product, share_product

cdef enum:
    POINTS = 36
    GRADIENT_CHANNELS = 64  # the side of a block of weights whose gradient is summed at once
    GRADIENT_TILES = 32


# Each transform maps a line of vectors, `step` apart, to another such line.

cdef inline void input_line(const vec* d, vec* out, int step) noexcept nogil:
    """Bᵀ: 6 to 6."""
    cdef vec even_a = vfma(splat(-2), d[2], d[4]), odd_a = vfma(splat(-2), d[1], d[3])
    cdef vec even_b = vfma(splat(-0.5), d[2], d[4]), odd_b = vfma(splat(-0.5), d[1], d[3])
    out[0] = vfma(splat(-2.5), d[2], d[0] + d[4])
    out[step] = vfma(splat(M_SQRT1_2), odd_a, even_a)
    out[2 * step] = vfma(splat(-M_SQRT1_2), odd_a, even_a)
    out[3 * step] = vfma(splat(M_SQRT2), odd_b, even_b)
    out[4 * step] = vfma(splat(-M_SQRT2), odd_b, even_b)
    out[5 * step] = vfma(splat(-2.5), d[3], d[1] + d[5])


cdef inline void output_line(const vec* m, vec* out, int step) noexcept nogil:
    """Aᵀ: 6 to 4."""
    cdef vec even_a = m[1] + m[2], odd_a = (m[1] - m[2]) * splat(M_SQRT1_2)
    cdef vec even_b = m[3] + m[4], odd_b = (m[3] - m[4]) * splat(M_SQRT2)
    out[0] = m[0] + even_a + even_b
    out[step] = odd_a + odd_b
    out[2 * step] = vfma(splat(0.5), even_a, even_b + even_b)
    out[3 * step] = vfma(splat(0.5), odd_a, vfma(splat(2), odd_b, m[5]))


cdef inline void output_gradient_line(const vec* dy, vec* out, int step) noexcept nogil:
    """A: 4 to 6."""
    cdef vec even_a = vfma(splat(0.5), dy[2], dy[0]), odd_a = vfma(splat(0.5), dy[3], dy[1])
    cdef vec even_b = vfma(splat(2), dy[2], dy[0]), odd_b = vfma(splat(2), dy[3], dy[1])
    out[0] = dy[0]
    out[step] = vfma(splat(M_SQRT1_2), odd_a, even_a)
    out[2 * step] = vfma(splat(-M_SQRT1_2), odd_a, even_a)
    out[3 * step] = vfma(splat(M_SQRT2), odd_b, even_b)
    out[4 * step] = vfma(splat(-M_SQRT2), odd_b, even_b)
    out[5 * step] = dy[3]


cdef inline void weight_line(const vec* g, vec* out, int step) noexcept nogil:
    """G: 3 to 6."""
    cdef vec even_a = vfma(splat(0.5), g[2], g[0]) * splat(-2.0 / 3)
    cdef vec even_b = vfma(splat(2), g[2], g[0]) * splat(1.0 / 6)
    out[0] = g[0]
    out[step] = vfma(splat(-M_SQRT2 / 3), g[1], even_a)
    out[2 * step] = vfma(splat(M_SQRT2 / 3), g[1], even_a)
    out[3 * step] = vfma(splat(M_SQRT2 / 6), g[1], even_b)
    out[4 * step] = vfma(splat(-M_SQRT2 / 6), g[1], even_b)
    out[5 * step] = g[2]


cdef inline void weight_gradient_line(const vec* u, vec* out, int step) noexcept nogil:
    """Gᵀ: 6 to 3."""
    cdef vec even_a = (u[1] + u[2]) * splat(-2.0 / 3), even_b = (u[3] + u[4]) * splat(1.0 / 6)
    out[0] = u[0] + even_a + even_b
    out[step] = vfma(splat(M_SQRT2 / 3), u[2] - u[1], (u[3] - u[4]) * splat(M_SQRT2 / 6))
    out[2 * step] = vfma(splat(0.5), even_a, vfma(splat(2), even_b, u[5]))


cdef inline void transform_line(const vec* source, vec* out, int step, int before,
                                int after) noexcept nogil:
    """The sizes tell the five transforms apart."""
    if before == 3:
        weight_line(source, out, step)
    elif before == 4:
        output_gradient_line(source, out, step)
    elif after == 3:
        weight_gradient_line(source, out, step)
    elif after == 4:
        output_line(source, out, step)
    else:
        input_line(source, out, step)


cdef inline void scatter(const real** pixels, Index channel, int size, real* planes,
                         Index plane) noexcept nogil:
    """Transform one vector of each of size × size pixels into the 36 planes."""
    cdef vec half[POINTS]
    cdef vec line[6]
    cdef int i, j
    for i in range(size):
        for j in range(size):
            line[j] = load(pixels[i * size + j] + channel)
        transform_line(line, half + i, 6, size, 6)
    for j in range(6):
        transform_line(half + 6 * j, line, 1, size, 6)
        for i in range(6):
            store(planes, line[i])
            planes += plane


cdef inline void gather(const real* planes, Index plane, int size, vec* out) noexcept nogil:
    """Transform one vector of each of the 36 planes into size × size vectors."""
    cdef vec half[POINTS]
    cdef vec line[6]
    cdef int i, j
    for j in range(6):
        for i in range(6):
            line[i] = load(planes)
            planes += plane
        transform_line(line, half + j, 6, 6, size)
    for i in range(size):
        transform_line(half + 6 * i, out + size * i, 1, 6, size)


cdef inline vec rounding_noise(const real* planes, Index plane) noexcept nogil:
    """Below this, a tile's outputs are taken to be zero.

    A blank patch beside a bright one must give exactly 0, as it does directly, or the ReLU after
    it would let a gradient through at random.
    """
    cdef vec largest = splat(0)
    cdef int i, j
    for i in range(1, 3):
        for j in range(1, 3):
            largest = vmax(largest, magnitude(load(planes + (6 * i + j) * plane)))
    return largest * splat(1e-5 if sizeof(real) == 4 else 2e-14)


cdef inline Index plane_size(Index reals) noexcept nogil:
    """An odd number of cache lines, so that the 36 planes do not evict each other."""
    return (ceil_div(reals, 16) | 1) * 16


cdef class WinogradWeights(PackWeights):
    """G g Gᵀ, as [point][panel][channel][column]."""

    cdef Index packed_reals(self):
        self.scratch = Tensor(1, 9 * self.depth * panel_step(self.columns))
        return POINTS * plane_size(packed_size(self.depth, self.columns))

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_parts, job.part, job.parts)
        cdef Index size = self.depth * panel_step(self.columns), panel, v
        cdef Index plane = plane_size(packed_size(self.depth, self.columns))
        cdef const real* taps[9]
        for v in range(9):
            taps[v] = at(self.scratch, job) + v * size
        for panel in range(mine.start, mine.stop):
            self.pack_panel(panel, at(self.scratch, job))
            for v in range(size // LANES):
                scatter(taps, v * LANES, 3, &self.target[panel * size + v * LANES], plane)


cdef class Tiled(Op):
    """Cuts `target` into 4×4 tiles, each over a 6×6 patch of `source`."""

    cdef Tensor source, target
    cdef Index top, left  # padding
    cdef Index tiles_down, tiles_across, tiles
    cdef const real[::1] zeros

    def __init__(self, Tensor source, Tensor target, Index top, Index left, allocate):
        self.source, self.target, self.tensors = source, target, (source, target)
        self.top, self.left = top, left
        self.tiles_down, self.tiles_across = ceil_div(target.height, 4), ceil_div(target.width, 4)
        self.tiles = self.tiles_down * self.tiles_across
        self.zeros = allocate(max(source.pitch, target.pitch))
        self.cost = <double>source.count * self.tiles / LANES * (
            20 * source.channels * target.pitch + 100 * (source.pitch + target.pitch))

    cdef void locate(self, Tensor tensor, const Job* job, Index tile, int size,
                     const real* outside, const real** pixels) noexcept nogil:
        """Point at each pixel of a tile (size 4) or its patch (size 6), or else at `outside`."""
        cdef unsigned int within = tile % self.tiles, across = self.tiles_across
        cdef Index y = within // across * 4, x = within % across * 4
        cdef const real* sample = at(tensor, job) + tile // self.tiles * tensor.size
        if size == 6:
            point_at(tensor, sample, y - self.top, x - self.left, 6, outside, pixels)
        else:
            point_at(tensor, sample, y, x, 4, outside, pixels)

    cdef void scatter_patches(self, const Job* job, Span tiles, Span channels, real* planes,
                              Index plane) noexcept nogil:
        """Bᵀ d B, as [point][tile][channel]."""
        cdef const real* pixels[POINTS]
        cdef Index tile, v
        for tile in range(tiles.start, tiles.stop):
            self.locate(self.source, job, tile, 6, &self.zeros[0], pixels)
            for v in range(channels.start // LANES, channels.stop // LANES):
                scatter(pixels, v * LANES, 6, planes, plane)
                planes += LANES


cdef inline void point_at(Tensor tensor, const real* sample, Index y, Index x, int size,
                          const real* outside, const real** pixels) noexcept nogil:
    cdef Index height = tensor.height, width = tensor.width, pitch = tensor.pitch
    cdef int i, j
    for i in range(size):
        for j in range(size):
            pixels[i * size + j] = (sample + ((y + i) * width + x + j) * pitch
                                    if 0 <= y + i < height and 0 <= x + j < width else outside)


cdef class WinogradCorrelate(Tiled):
    """target = bias + the transformed weights swept over source, then ReLU if `rectify`."""

    cdef const real[::1] packed, bias
    cdef const Index[::1] channel_steps, source_rows, target_rows
    cdef Index block, source_plane, target_plane
    cdef bint rectify

    def __init__(self, Tensor source, Tensor target, Index top, Index left,
                 const real[::1] packed, const real[::1] bias, bint rectify, allocate):
        super().__init__(source, target, top, left, allocate)
        self.packed, self.bias, self.rectify = packed, self.zeros if bias is None else bias, rectify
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
            self.scatter_patches(job, tiles, channels, patches, self.source_plane)
            p.rows = tiles.stop - tiles.start
            for point in range(POINTS):
                p.a = patches + point * self.source_plane
                p.b = &self.packed[point * weights_plane + columns.start // PANEL * p.b_panel]
                p.c = products + point * self.target_plane + columns.start
                multiply(&p)
            self.gather_tiles(job, tiles, columns, products)

    cdef void gather_tiles(self, const Job* job, Span tiles, Span columns,
                           real* products) noexcept nogil:
        cdef const real* discard = products + POINTS * self.target_plane
        cdef const real* pixels[16]
        cdef vec y[16]
        cdef vec bias, noise, value
        cdef Index tile, v
        cdef int i
        for tile in range(tiles.start, tiles.stop):
            self.locate(self.target, job, tile, 4, discard, pixels)
            for v in range(columns.start // LANES, columns.stop // LANES):
                gather(products + v * LANES, self.target_plane, 4, y)
                bias = load(&self.bias[v * LANES])
                noise = rounding_noise(products + v * LANES, self.target_plane)
                for i in range(16):
                    value = vselect(less(magnitude(y[i]), noise), splat(0), y[i]) + bias
                    if self.rectify:
                        value = relu(value)
                    store(<real*>pixels[i] + v * LANES, value)
            products += self.target.pitch


cdef class WinogradWeightGradient(Tiled):
    """Partial sums of dg, as [tap][in channel][out channel]."""

    cdef const Index[::1] channel_rows, tile_steps, product_rows
    cdef Index inputs, outputs  # channels of one block
    cdef Index source_plane, target_plane, product_plane

    def __init__(self, Tensor x, Tensor dy, Index top, Index left, allocate):
        super().__init__(x, dy, top, left, allocate)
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
        self.sums = Tensor(0, dy.channels, 9 * x.channels, 1, dy.pitch)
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
        cdef Span mine = share(job.count * self.tiles, job.part, job.parts), tiles, one
        cdef real* patches = at(self.scratch, job)
        cdef real* gradients = patches + POINTS * self.source_plane
        cdef real* products = gradients + POINTS * self.target_plane
        cdef Index tile, point
        cdef Product p = empty_product()
        p.a_rows, p.a_steps = &self.channel_rows[0], &self.tile_steps[0]
        p.c_rows, p.b_step = &self.product_rows[0], self.outputs
        p.rows = min(inputs.stop, self.source.channels) - inputs.start
        p.columns = outputs.stop - outputs.start
        tiles.stop = mine.start
        while tiles.stop < mine.stop:
            tiles.start, tiles.stop = tiles.stop, min(tiles.stop + GRADIENT_TILES, mine.stop)
            for tile in range(tiles.start, tiles.stop):
                one.start, one.stop = tile, tile + 1
                self.scatter_patches(job, one, inputs,
                                     patches + (tile - tiles.start) * self.inputs,
                                     self.source_plane)
                self.scatter_gradient(job, tile, outputs,
                                      gradients + (tile - tiles.start) * self.outputs)
            p.depth, p.accumulate = tiles.stop - tiles.start, tiles.start > mine.start
            for point in range(POINTS):
                p.a = patches + point * self.source_plane
                p.b = gradients + point * self.target_plane
                p.c = products + point * self.product_plane
                multiply(&p)
        self.gather_weights(job, products, inputs.start, p.rows, outputs)

    cdef void scatter_gradient(self, const Job* job, Index tile, Span channels,
                               real* planes) noexcept nogil:
        """A dy Aᵀ."""
        cdef const real* pixels[16]
        cdef Index v
        self.locate(self.target, job, tile, 4, &self.zeros[0], pixels)
        for v in range(channels.start // LANES, channels.stop // LANES):
            scatter(pixels, v * LANES, 4, planes, self.target_plane)
            planes += LANES

    cdef void gather_weights(self, const Job* job, const real* products, Index first, Index rows,
                             Span outputs) noexcept nogil:
        cdef Index pitch = self.sums.pitch, tap_step = self.source.channels * pitch, row, v
        cdef real* sums
        cdef vec dg[9]
        cdef int tap
        for row in range(rows):
            for v in range((outputs.stop - outputs.start) // LANES):
                gather(products + row * self.outputs + v * LANES, self.product_plane, 3, dg)
                sums = sums_at(self.sums, job) + (first + row) * pitch + outputs.start + v * LANES
                for tap in range(9):
                    if not job.fresh:
                        dg[tap] = dg[tap] + load(sums + tap * tap_step)
                    store(sums + tap * tap_step, dg[tap])
