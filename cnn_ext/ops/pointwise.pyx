# Runs a list of formulas, such as t = a * b and y = relu(t), in one pass over memory. Each formula
# is a vector loop over a block, which is so small that t never leaves the level-1 cache.

from libc.math cimport INFINITY

from cnn_ext.ops.activations cimport (
    ACTIVATIONS, ELU, EXP, GELU, HARDSIGMOID, HARDSWISH, HARDTANH, LEAKY_RELU, RELU, SIGMOID, SILU,
    TANH, activate, differentiate_kept,
)
from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, share
from cnn_ext.vectors.maths cimport exp, largest_lane, log, maximum, only_first_or
from cnn_ext.vectors.simd cimport (
    LANES, at, either_nan, equal, lane, less, load, magnitude, mask, nan_where, real, splat, store,
    sum_lanes, vec, vfma, vselect,
)

cpdef enum:
    ADD = 32  # after the activations
    SUB, MUL, FMA, DIV, MAXIMUM, MINIMUM, PRELU, EQUAL, MAXIMUM_SLOPE, PRELU_SLOPE, POW, SCALE_BY
    SPLAT, SUM_PIXELS, MAX_PIXELS, SUM_CHANNELS, MAX_CHANNELS  # the sums are of a * b
    GRADIENT = 64  # added to an activation
    MAX_FORMULAS = 16
    BLOCK_REALS = 1024

cdef enum:
    RESULT = 3
    OPERANDS

# How far an operand lies from its tensor's start, and how that grows. A step of 0 broadcasts.
# The last two are the steps within a block, which is all that a temporary has.
cdef struct Place:
    Index offset, sample_step, band_step, pixel_step, vector_step, down, across

# Some vectors of each of some pixels. The operands are a, b, c and the result.
cdef struct Block:
    real* data[OPERANDS]
    Index down[OPERANDS]
    Index across[OPERANDS]
    Index pixels, vectors


cdef inline vec power(vec x, vec exponent, vec of_minus_one) noexcept nogil:
    """As in C, -0 and -inf pass their sign on if the exponent is whole, and are never NaN."""
    cdef int sign_bit = 8 * sizeof(real) - 1
    cdef mask negative = less(x, splat(0)) & less(splat(-INFINITY), x)
    negative = negative | (equal(of_minus_one, of_minus_one) & (<mask>x >> sign_bit))
    return exp(exponent * log(magnitude(x))) * vselect(negative, of_minus_one, splat(1))


cdef inline vec evaluate(int function, vec a, vec b, vec c, vec p, vec q) noexcept nogil:
    if function < ACTIVATIONS:
        return activate(function, a, p, q)
    elif function == ADD:
        return a + b
    elif function == SUB:
        return a - b
    elif function == MUL:
        return a * b
    elif function == FMA:
        return vfma(a, b, c)
    elif function == DIV:
        return a / b
    elif function == MAXIMUM:
        return maximum(a, b)
    elif function == MINIMUM:
        return -maximum(-a, -b)
    elif function == PRELU:
        return activate(LEAKY_RELU, a, b, b)
    elif function == EQUAL:
        return vselect(equal(a, b), splat(1), splat(0))
    elif function == MAXIMUM_SLOPE:  # along a
        return vselect(less(a, b), splat(0), vselect(equal(a, b), splat(0.5), splat(1)))
    elif function == PRELU_SLOPE:
        return vselect(less(splat(0), a), splat(1), b)
    elif function == POW:
        return power(a, p, q)
    elif function == SCALE_BY:
        return a * p
    elif function == SPLAT:
        return splat(lane(a, 0))
    return differentiate_kept(function - GRADIENT, a, b, p, q)


cdef inline const real* operand(const Block* block, int j, Index pixel, Index v) noexcept nogil:
    return block.data[j] + pixel * block.down[j] + v * block.across[j]


cdef inline void map_block(int function, const Block* block, vec p, vec q) noexcept nogil:
    cdef real* result
    cdef Index pixel, v
    for pixel in range(block.pixels):
        result = block.data[RESULT] + pixel * block.down[RESULT]
        for v in range(block.vectors):
            store(result + v * block.across[RESULT], evaluate(
                function, load(operand(block, 0, pixel, v)), load(operand(block, 1, pixel, v)),
                load(operand(block, 2, pixel, v)), p, q))


cdef inline void map_either(int function, bint backward, const Block* block, vec p,
                            vec q) noexcept nogil:
    if backward:
        map_block(function + GRADIENT, block, p, q)
    else:
        map_block(function, block, p, q)


cdef inline Block longest_inside(const Block* block) noexcept nogil:
    """Exchanges the two loops where the inner one would be short."""
    cdef Block turned = block[0]
    cdef int j
    if block.vectors < min(block.pixels, 8):
        turned.pixels, turned.vectors = block.vectors, block.pixels
        for j in range(OPERANDS):
            turned.down[j], turned.across[j] = block.across[j], block.down[j]
    return turned


cdef void map_any(int function, const Block* given, real first, real second) noexcept nogil:
    """A constant gives each common function a loop with no branch in it."""
    cdef Block turned = longest_inside(given)
    cdef const Block* block = &turned
    cdef vec p = splat(first), q = splat(second)
    cdef bint backward = function >= GRADIENT
    cdef int plain = function % GRADIENT
    if plain == ADD:
        map_block(ADD, block, p, q)
    elif plain == SUB:
        map_block(SUB, block, p, q)
    elif plain == MUL:
        map_block(MUL, block, p, q)
    elif plain == FMA:
        map_block(FMA, block, p, q)
    elif plain == EXP:
        map_either(EXP, backward, block, p, q)
    elif plain == PRELU:
        map_block(PRELU, block, p, q)
    elif plain == SCALE_BY:
        map_block(SCALE_BY, block, p, q)
    elif plain == RELU:
        map_either(RELU, backward, block, p, q)
    elif plain == LEAKY_RELU:
        map_either(LEAKY_RELU, backward, block, p, q)
    elif plain == HARDTANH:
        map_either(HARDTANH, backward, block, p, q)
    elif plain == HARDSWISH:
        map_either(HARDSWISH, backward, block, p, q)
    elif plain == SIGMOID:
        map_either(SIGMOID, backward, block, p, q)
    elif plain == TANH:
        map_either(TANH, backward, block, p, q)
    elif plain == SILU:
        map_either(SILU, backward, block, p, q)
    elif plain == ELU:
        map_either(ELU, backward, block, p, q)
    elif plain == HARDSIGMOID:
        map_either(HARDSIGMOID, backward, block, p, q)
    elif plain == GELU:
        map_either(GELU, backward, block, p, q)
    else:
        map_block(function, block, p, q)


cdef inline vec combine(bint largest, vec a, vec b) noexcept nogil:
    return maximum(a, b) if largest else a + b


cdef inline vec term(bint largest, const Block* block, Index pixel, Index v) noexcept nogil:
    cdef vec a = load(operand(block, 0, pixel, v))
    return a if largest else a * load(operand(block, 1, pixel, v))


cdef inline vec reduce_run(bint largest, const Block* block, Index pixel, Index v, bint downwards,
                           Index count) noexcept nogil:
    """Of `count` terms from (pixel, v) on, in two chains so that neither waits for the other."""
    cdef vec even = splat(-INFINITY if largest else 0), odd = even
    cdef Index down = downwards, across = not downwards, _
    for _ in range(count // 2):
        even = combine(largest, even, term(largest, block, pixel, v))
        odd = combine(largest, odd, term(largest, block, pixel + down, v + across))
        pixel, v = pixel + 2 * down, v + 2 * across
    if count % 2:
        even = combine(largest, even, term(largest, block, pixel, v))
    return combine(largest, even, odd)


cdef inline void reduce_pixels(bint largest, const Block* block, bint fresh) noexcept nogil:
    cdef real* result = block.data[RESULT]
    cdef vec total
    cdef Index v
    for v in range(block.vectors):
        total = reduce_run(largest, block, 0, v, True, block.pixels)
        store(result, total if fresh else combine(largest, total, load(result)))
        result += LANES


cdef inline void reduce_channels(bint largest, const Block* block, bint fresh,
                                 Index channels) noexcept nogil:
    """`channels` are those left from the block's first on. The result fills every lane."""
    cdef vec nothing = splat(-INFINITY if largest else 0), total, nans
    cdef Index last = block.vectors - 1, pixel
    cdef real* result
    for pixel in range(block.pixels):
        result = block.data[RESULT] + pixel * block.down[RESULT]
        total = only_first_or(channels - last * LANES, term(largest, block, pixel, last), nothing)
        total = combine(largest, total, reduce_run(largest, block, pixel, 0, False, last))
        if largest:  # the sum is 0, or NaN if any lane is
            nans = nan_where(either_nan(total, total), splat(0))
            total = largest_lane(total) + splat(sum_lanes(nans))
        else:
            total = splat(sum_lanes(total))
        store(result, total if fresh else combine(largest, total, load(result)))


cdef class Pointwise(Op):
    """Formula i has `functions[i]`, two `arguments[i]`, and four `operands` and `places`.

    The formulas run over samples shaped like `like`. Its pixels are cut into `bands`, which are
    the units of work; a reduction over pixels gives a result for each. With no bands, nothing is
    broadcast, and a job's samples are one long pixel. An operand that is None is a temporary.
    """

    cdef tuple operands
    cdef void* holders[MAX_FORMULAS * OPERANDS]
    cdef const Index[::1] functions
    cdef const Index[:, ::1] places
    cdef const real[:, ::1] arguments
    cdef Index channels, pixels, vectors, size, bands, block_pixels, block_vectors

    def __init__(self, const Index[::1] functions, const real[:, ::1] arguments, tuple operands,
                 const Index[:, ::1] places, Tensor like, Index bands, Index temporaries,
                 double cycles_per_vector):
        if not len(operands) == len(places) == 4 * len(functions) <= 4 * MAX_FORMULAS:
            raise ValueError(f"a pass takes up to {MAX_FORMULAS} formulas, of four operands each")
        for function in functions:
            if not (0 <= function < ACTIVATIONS or ADD <= function <= MAX_CHANNELS
                    or 0 <= function - GRADIENT < ACTIVATIONS):
                raise ValueError(f"there is no pointwise function {function}")
        self.functions, self.arguments, self.places = functions, arguments, places
        if temporaries:
            self.scratch = Tensor(temporaries, BLOCK_REALS)
        self.operands = operands
        for i, operand in enumerate(operands):
            self.holders[i] = <void*>self.scratch if operand is None else <void*><Tensor?>operand
        self.tensors = tuple({operand: 0 for operand in operands if operand and operand.size})
        self.channels, self.pixels, self.bands = like.channels, like.height * like.width, bands
        self.vectors, self.size = like.pitch // LANES, like.size
        if like.size < LANES or bands and like.pitch % LANES:
            raise ValueError("a pass needs whole vectors, unless nothing is broadcast")
        self.block_vectors = BLOCK_REALS // LANES if bands or len(functions) > 1 else 1 << 40
        self.block_pixels = max(self.block_vectors // max(self.vectors, 1), 1)
        self.cost = cycles_per_vector * like.count * like.size / LANES
        self.max_parts = bands or max(1, like.size // 1024)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index reals = job.count * self.size, unit, band
        cdef Span mine = share(job.count * self.bands or reals // LANES, job.part, job.parts)
        if not self.bands:
            self.run_band(job, 0, 0, Span(0, 1), mine, 0)
            if reals % LANES and job.part == job.parts - 1:  # it overlaps the vector before
                self.run_band(job, 0, 0, Span(0, 1), Span(0, 1), reals - LANES)
            return
        for unit in range(mine.start, mine.stop):
            band = unit % self.bands
            self.run_band(job, unit // self.bands, band, share(self.pixels, band, self.bands),
                          Span(0, self.vectors), 0)

    cdef void run_band(self, const Job* job, Index sample, Index band, Span pixels, Span vectors,
                       Index shift) noexcept nogil:
        cdef real* starts[MAX_FORMULAS * OPERANDS]
        cdef const Place* places = <const Place*>&self.places[0, 0]
        cdef const Place* place
        cdef Index pixel = pixels.start, v, i, j
        cdef Block block
        for i in range(self.places.shape[0]):
            starts[i] = (at(<Tensor>self.holders[i], job) + places[i].offset
                         + sample * places[i].sample_step + band * places[i].band_step
                         + (shift if places[i].vector_step else 0))
        while pixel < pixels.stop:
            block.pixels, v = min(self.block_pixels, pixels.stop - pixel), vectors.start
            while v < vectors.stop:
                block.vectors = min(self.block_vectors, vectors.stop - v)
                for i in range(self.functions.shape[0]):
                    for j in range(OPERANDS):
                        place = &places[OPERANDS * i + j]
                        block.data[j] = (starts[OPERANDS * i + j] + pixel * place.pixel_step
                                         + v * place.vector_step)
                        block.down[j], block.across[j] = place.down, place.across
                    run_formula(<int>self.functions[i], &block, &self.arguments[i, 0],
                                pixel == pixels.start, v * LANES, self.channels)
                v += block.vectors
            pixel += block.pixels


cdef inline void run_formula(int function, const Block* block, const real* arguments,
                             bint first_pixel, Index channel, Index channels) noexcept nogil:
    if function == SUM_PIXELS:
        reduce_pixels(False, block, first_pixel)
    elif function == MAX_PIXELS:
        reduce_pixels(True, block, first_pixel)
    elif function == SUM_CHANNELS:
        reduce_channels(False, block, channel == 0, channels - channel)
    elif function == MAX_CHANNELS:
        reduce_channels(True, block, channel == 0, channels - channel)
    else:
        map_any(function, block, arguments[0], arguments[1])


cdef class Accumulate(Op):
    """total += other, for the gradients of a weight that is used twice."""

    cdef real[::1] total
    cdef const real[::1] other

    def __init__(self, real[::1] total, const real[::1] other):
        self.total, self.other, self.whole, self.cost = total, other, True, 0.3 * len(total)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.total.shape[0] // LANES, job.part, job.parts)
        cdef real* total = &self.total[0]
        cdef Index v
        for v in range(mine.start, mine.stop):
            store(total + v * LANES, load(total + v * LANES) + load(&self.other[v * LANES]))
