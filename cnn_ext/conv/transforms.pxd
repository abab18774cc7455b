# Winograd's F(4×4, 3×3) and F(2×2, 3×3): convolution at stride 1 with 1/4 or 4/9 of the
# multiplications. A tile of outputs needs a 6×6 or a 4×4 patch d of inputs. With weights g,
#
#     y = Aᵀ [ (G g Gᵀ) * (Bᵀ d B) ] A        dg = Gᵀ [ (Bᵀ d B) * (A dy Aᵀ) ] G
#
# where * multiplies 36 or 16 pairs of numbers. Summed over channels (for y) or tiles (for dg), each
# is a matrix product. dx is the forward pass again, with the weights mirrored and transposed.
# The polynomials are evaluated at 0, ±a, ±b and infinity, with a = 1/√2 and b = √2, or at 0, ±1 and
# infinity. These points keep every coefficient near 1, and so the rounding error small.
#
# The point at infinity reaches only a tile's last output, so a short tile does without it.
#
# A kernel of one row has `flat` tiles, 1×4 from 1×6, and so half of the multiplications. Only the
# matrices on the right then apply.

from libc.math cimport M_SQRT1_2, M_SQRT2

from cnn_ext.engine cimport Index
from cnn_ext.vectors.bfloat16 cimport store_pairs
from cnn_ext.vectors.simd cimport (
    LANES, claim, fence, fetch, load, magnitude, opaque, real, splat, store, vec, vfma, vmax,
)

cdef enum:
    RUN = 4  # tiles that are transformed together
    WEIGHT_A = -3  # the points ±a weigh 2 / -3, and ±b weigh 2 / 12
    WEIGHT_B = 12


# Each transform maps a line of vectors to another, whose entries are `step` apart.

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


cdef inline vec every_other(const vec* c, int first, int size, real square) noexcept nogil:
    """c[first] + c[first + 2] * square + ..., by Horner's rule."""
    cdef int last = size - 1 - (size - 1 - first) % 2, i
    cdef vec total = c[last]
    for i in range(last - 2, first - 1, -2):
        total = vfma(splat(square), total, c[i])
    return total


cdef inline void evaluate_line(const vec* c, vec* out, int step, int size) noexcept nogil:
    """A or G, `size` to 6: the polynomial with coefficients c, at each point."""
    cdef vec even_a = every_other(c, 0, size, 0.5), odd_a = every_other(c, 1, size, 0.5)
    cdef vec even_b = every_other(c, 0, size, 2), odd_b = every_other(c, 1, size, 2)
    out[0], out[5 * step] = c[0], c[size - 1]
    out[step] = weighted(vfma(splat(M_SQRT1_2), odd_a, even_a), WEIGHT_A, size)
    out[2 * step] = weighted(vfma(splat(-M_SQRT1_2), odd_a, even_a), WEIGHT_A, size)
    out[3 * step] = weighted(vfma(splat(M_SQRT2), odd_b, even_b), WEIGHT_B, size)
    out[4 * step] = weighted(vfma(splat(-M_SQRT2), odd_b, even_b), WEIGHT_B, size)


cdef inline void combine_line(const vec* m, vec* out, int step, int size) noexcept nogil:
    """Aᵀ or Gᵀ, 6 to `size`: entry i sums each m times its point to the power i."""
    cdef vec a[2]
    cdef vec b[2]
    cdef vec total
    cdef int i
    a[0] = weighted(m[1] + m[2], WEIGHT_A, size)
    b[0] = weighted(m[3] + m[4], WEIGHT_B, size)
    a[1] = weighted((m[1] - m[2]) * splat(M_SQRT1_2), WEIGHT_A, size)
    b[1] = weighted((m[3] - m[4]) * splat(M_SQRT2), WEIGHT_B, size)
    for i in range(size):
        if i < 2:
            total = a[i] + b[i]
        else:
            total = vfma(splat(<real>1 / (1 << i // 2)), a[i % 2], b[i % 2] * splat(1 << i // 2))
        if i == 0:
            total = total + m[0]
        if i == size - 1:
            total = total + m[5]
        out[i * step] = total


cdef inline vec weighted(vec value, int divisor, int size) noexcept nogil:
    """G, whose size is the odd one, also carries each point's weight in the interpolation."""
    if size % 2:
        return value * splat(<real>2 / divisor)
    return value


cdef inline void to_points(const vec* c, vec* out, int size, int patch) noexcept nogil:
    """Bᵀ for a line of a patch, A for one of a tile of dy, and G for one of a kernel."""
    cdef vec even, odd
    if patch == 1:
        out[0] = c[0]
    elif patch == 6 and size == 6:
        input_line(c, out, 1)
    elif patch == 6:
        evaluate_line(c, out, 1, size)
    elif size == 4:
        out[0], out[1], out[2], out[3] = c[0] - c[2], c[1] + c[2], c[2] - c[1], c[3] - c[1]
    else:
        even, odd = c[0], c[1]
        if size == 3:
            even, odd = (c[0] + c[2]) * splat(0.5), c[1] * splat(0.5)
        out[0], out[1], out[2], out[3] = c[0], even + odd, even - odd, c[size - 1]


cdef inline void from_points(const vec* m, vec* out, int step, int size, int patch) noexcept nogil:
    """Aᵀ for a line of a tile, and Gᵀ for one of a kernel."""
    if patch == 1:
        out[0] = m[0]
    elif patch == 6:
        combine_line(m, out, step, size)
    elif size == 2:
        out[0], out[step] = m[0] + (m[1] + m[2]), (m[1] - m[2]) + m[3]
    else:
        out[0], out[step] = vfma(splat(0.5), m[1] + m[2], m[0]), (m[1] - m[2]) * splat(0.5)
        out[2 * step] = vfma(splat(0.5), m[1] + m[2], m[3])


cdef inline int tall(int side, bint flat) noexcept nogil:
    return 1 if flat else side


cdef inline void transform(const real** rows, Index left, Index dilation, Index width, Index pitch,
                           int size, int patch, bint flat, Index tiles, real* planes,
                           Index tile_step, Index last_tile, Index plane,
                           bint paired, Index ahead) noexcept nogil:
    """One vector of channels, for up to RUN tiles in a row, into a plane for each point.

    Tile t covers `size` of the `rows`, from column left + t * (patch - 2) * dilation. Columns
    outside `width` are zero. Neighbouring tiles share their common columns' transforms. Channels
    that are `paired` in bfloat16 take half a vector. The last tile goes to offset `last_tile`.
    Unless `ahead` is 0, the next call reads that much further on, and its lines are prefetched.
    """
    cdef vec half[(4 * RUN + 2) * 6]
    cdef vec line[6]
    cdef vec points[6]
    cdef Index column, tile
    cdef real* target
    cdef int side = patch - 2, height = tall(patch, flat), i, j
    for column in range((tiles - 1) * side + size):
        if 0 <= left + column * dilation < width:
            for i in range(tall(size, flat)):
                line[i] = load(rows[i] + (left + column * dilation) * pitch)
                if ahead:
                    fetch(rows[i] + (left + column * dilation) * pitch + ahead)
            to_points(line, half + height * column, size, height)
        else:
            for i in range(height):
                store(opaque(<real*>&half[height * column + i]), splat(0))
    for tile in range(tiles):
        target = planes + (last_tile if tile == tiles - 1 else tile * tile_step)
        for i in range(height):
            for j in range(size):
                line[j] = half[height * (tile * side + j) + i]
            to_points(line, points, size, patch)
            for j in range(patch):
                if paired:
                    store_pairs(target, points[j])
                else:
                    store(target, points[j])
                if ahead:
                    claim(target + LANES)
                target = opaque(target + plane)


cdef inline void restore_rows(const real* planes, Index plane, int size, int patch, bint flat,
                              vec* half) noexcept nogil:
    """The first half of turning one vector of each plane into size × size vectors."""
    cdef vec line[6]
    cdef int height = tall(patch, flat), i, j
    if height == 6:
        half = <vec*>opaque(<real*>half)  # they do not fit the registers, and spills cost more
    for i in range(height):
        for j in range(patch):
            line[j] = load(planes)
            planes = opaque(planes + plane)
        from_points(line, half + i, height, size, patch)
        if height == 6:
            fence()


cdef inline void restore_column(const vec* half, int column, int size, int height,
                                vec* out) noexcept nogil:
    """The second half, for one column of the result. `height` is that of a patch."""
    from_points(half + height * column, out, 1, size, height)


cdef inline vec rounding_noise(const real* planes, Index plane, bint flat, bint last_row,
                               bint last_column) noexcept nogil:
    """Below this, a tile's outputs are taken to be zero. A 4×4 patch needs no such care.

    A blank patch beside a bright one must give exactly 0, as it does directly, or the ReLU after
    it would let a gradient through at random. A short tile lacks its last row or column of points.
    """
    cdef vec largest = splat(0)
    cdef int i
    for i in range(1, 5 if flat else 1):
        largest = vmax(largest, magnitude(load(planes + i * plane)))
    for i in range(0 if flat else 2):  # between them, these see every pixel but the four corners
        largest = vmax(largest, magnitude(load(planes + (7 + i) * plane)))
        largest = vmax(largest, magnitude(load(planes + (13 + i) * plane)))
        largest = vmax(largest, magnitude(load(planes + (1 + 30 * i * last_row) * plane)))
        largest = vmax(largest, magnitude(load(planes + (6 + 5 * i * last_column) * plane)))
    # An infinity becomes NaN, which nothing is below.
    return vfma(largest, splat(2e-6 if sizeof(real) == 4 else 4e-15), largest - largest)
