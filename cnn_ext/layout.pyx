# Copies between the caller's NCHW arrays and the kernels' [row][column][channel] tensors.

from libc.string cimport memcpy

from cnn_ext.engine cimport Index, Job, Op, Port, Span, Tensor, ceil_div, share
from cnn_ext.simd cimport LANES, at, claim, fetch, interleave, load, opaque, real, store, vec

cdef enum:
    SHORT_RUN = 256  # reals that are not worth a call to the C library
    FAR_REALS = 16384  # a matrix this large is unlikely to be in the nearer caches

# Where a matrix lies: element (i, j) is at data[i * i_step + j * j_step].
cdef struct Grid:
    real* data
    Index i_step, j_step
    bint roomy  # each row has a whole vector to itself, even if it is shorter


cdef inline Grid grid(const real* data, Index i_step, Index j_step) noexcept nogil:
    cdef Grid result
    result.data, result.i_step, result.j_step = <real*>data, i_step, j_step
    result.roomy = False
    return result


cdef inline Grid roomy_grid(real* data, Index step) noexcept nogil:
    """Pixels that are `step` apart, with their channels in whole vectors if there is room."""
    cdef Grid result = grid(data, step, 1)
    result.roomy = step >= LANES
    return result


cdef inline void swap_runs(vec* rows, int run) noexcept nogil:
    cdef vec even
    cdef int i
    for i in range(LANES):
        if run < LANES and not i & run:
            even = interleave(rows[i], rows[i + run], run, 0)
            rows[i + run] = interleave(rows[i], rows[i + run], run, 1)
            rows[i] = even


cdef inline void transpose_square(const real* source, Index source_step, real* target,
                                  Index target_step, Index loads, Index stores) noexcept nogil:
    cdef vec rows[LANES]
    cdef int i
    for i in range(LANES):
        rows[i] = load(source)
        source = opaque(source + (source_step if i + 1 < loads else 0))
    swap_runs(rows, 1)
    swap_runs(rows, 2)
    swap_runs(rows, 4)
    swap_runs(rows, 8)
    for i in range(LANES):
        if i < stores:
            store(target, rows[i])
            target = opaque(target + target_step)


cdef inline void look_ahead(const real* source, Index source_step, real* target, Index target_step,
                            bint down) noexcept nogil:
    """Ask for this square of the next patch. The processor cannot follow so many rows itself."""
    cdef int _
    source += 8 * LANES * (source_step if down else 1)
    target += 8 * LANES * (1 if down else target_step)
    for _ in range(LANES):
        fetch(source)
        claim(target)
        source, target = opaque(source + source_step), opaque(target + target_step)


cdef void transpose(const real* source, Index source_step, real* target, Index target_step,
                    Index rows, Index columns) noexcept nogil:
    """target[j][i] = source[i][j], in whole vectors. Edge squares overlap."""
    cdef Index down = ceil_div(rows, LANES), across = ceil_div(columns, LANES)
    cdef Index first_row, first_column, a, b, i, j
    # Patches of 8 by 8 squares use up whole cache lines on both sides.
    for first_row in range(0, down, 8):
        for first_column in range(0, across, 8):
            for a in range(first_row, min(first_row + 8, down)):
                i = max(min(a * LANES, rows - LANES), 0)
                for b in range(first_column, min(first_column + 8, across)):
                    j = max(min(b * LANES, columns - LANES), 0)
                    if rows * columns >= FAR_REALS:
                        look_ahead(source + i * source_step + j, source_step,
                                   target + j * target_step + i, target_step, rows > columns)
                    if min(rows, columns) >= LANES:
                        transpose_square(source + i * source_step + j, source_step,
                                         target + j * target_step + i, target_step, LANES, LANES)
                    else:
                        transpose_square(source + i * source_step + j, source_step,
                                         target + j * target_step + i, target_step, rows, columns)


cdef inline void copy_rows(const real* source, Index source_step, real* target, Index target_step,
                           Index rows, Index columns) noexcept nogil:
    cdef Index _, v
    if source_step == columns and target_step == columns:
        rows, columns = 1, rows * columns
    for _ in range(rows):
        if columns < LANES:
            for v in range(columns):
                opaque(target + v)[0] = source[v]
        elif columns <= SHORT_RUN:
            for v in range(columns // LANES):
                store(opaque(target + v * LANES), load(source + v * LANES))
            store(target + columns - LANES, load(source + columns - LANES))
        else:
            memcpy(target, source, columns * sizeof(real))
        source += source_step
        target += target_step


cdef void move(Grid source, Grid target, Index rows, Index columns) noexcept nogil:
    """Copy a matrix between any two layouts, touching nothing outside it but a roomy padding."""
    cdef Index i, j
    cdef bint square = rows >= LANES and (columns >= LANES or source.roomy or target.roomy)
    if source.j_step == 1 and target.j_step == 1 and columns > 1:
        copy_rows(source.data, source.i_step, target.data, target.i_step, rows, columns)
    elif source.i_step == 1 and target.i_step == 1 and rows > 1:
        move(grid(source.data, source.j_step, 1), grid(target.data, target.j_step, 1),
             columns, rows)
    elif square and source.j_step == 1 and target.i_step == 1:
        transpose(source.data, source.i_step, target.data, target.j_step, rows, columns)
    elif square and source.i_step == 1 and target.j_step == 1:
        transpose(source.data, source.j_step, target.data, target.i_step, columns, rows)
    elif columns == 3 and source.i_step == 1 and target.i_step == 3 and target.j_step == 1:
        for i in range(rows):  # colour images; the compiler vectorises this case
            for j in range(3):
                target.data[3 * i + j] = source.data[i + j * source.j_step]
    elif rows > columns:
        move(grid(source.data, source.j_step, source.i_step),
             grid(target.data, target.j_step, target.i_step), columns, rows)
    else:
        for i in range(rows):
            for j in range(columns):
                target.data[i * target.i_step + j * target.j_step] = (
                    source.data[i * source.i_step + j * source.j_step])


cdef void scale_pixels(const unsigned char* source, Index source_step, real* target,
                       Index target_step, Index count) noexcept nogil:
    cdef Index i
    if source_step == 1 and target_step == 1:  # the compiler vectorises this case
        for i in range(count):
            target[i] = <real>source[i] / <real>255
    else:
        for i in range(count):
            target[i * target_step] = <real>source[i * source_step] / <real>255


cdef class Transfer(Op):
    """Fills a tensor from one of the caller's arrays or, with `outward`, the array from it.

    `image` has the array's sizes. It is the tensor itself, unless that is the image flattened.
    """

    cdef Tensor tensor, image
    cdef Index port
    cdef bint outward

    def __init__(self, Tensor tensor, Tensor image, Index port, bint outward):
        self.tensor, self.image, self.port, self.outward = tensor, image, port, outward
        self.tensors = (tensor,)
        self.cost = 0.5 * tensor.count * tensor.size
        self.max_parts = max(image.height, image.channels // 1024)

    cdef void attach(self, const Port* ports) noexcept nogil:
        cdef const Port* port = &ports[self.port]
        cdef Index height = self.image.height, width = self.image.width, pitch = self.tensor.pitch
        cdef Index channel_step = 1
        cdef char* borrowed = NULL
        if self.image is not self.tensor:
            channel_step, pitch = height * width, 1
        if (self.tensor.borrowable and not port.pixels and port.steps[0] == self.tensor.size
                and (self.image.channels == 1 or port.steps[1] == channel_step)
                and (height == 1 or port.steps[2] == width * pitch)
                and (width == 1 or port.steps[3] == pitch)):
            borrowed = port.data
        if self.tensor.borrowed != borrowed:  # a write would take the line from the other cores
            self.tensor.borrowed = borrowed

    cdef void run(self, const Job* job) noexcept nogil:
        if self.tensor.borrowed:
            return
        cdef const Port* port = &job.ports[self.port]
        cdef Index height = self.image.height, width = self.image.width, n, row, c, offset
        cdef Span rows = share(height, job.part, job.parts if height > 1 else 1)
        cdef Span channels = share(self.image.channels, job.part, 1 if height > 1 else job.parts)
        cdef Index depth = channels.stop - channels.start
        cdef Index pixel_step = port.steps[3] if width > 1 else port.steps[2]
        cdef Index runs = rows.stop - rows.start, run = width
        cdef Grid outer, inner = roomy_grid(NULL, self.tensor.pitch)
        if self.image is not self.tensor:
            inner = grid(NULL, 1, height * width)
        if port.steps[2] == width * pixel_step:  # the rows follow each other without a gap
            runs, run = 1, runs * width
        for n in range(job.count):
            for row in range(rows.start, rows.start + runs):
                offset = ((job.first + n) * port.steps[0] + channels.start * port.steps[1]
                          + row * port.steps[2])
                inner.data = (at(self.tensor, job) + n * self.tensor.size
                              + row * width * inner.i_step + channels.start * inner.j_step)
                if not port.pixels:
                    outer = grid(<real*>port.data + offset, pixel_step, port.steps[1])
                    if self.outward:
                        move(inner, outer, run, depth)
                    else:
                        move(outer, inner, run, depth)
                elif run == 1:
                    scale_pixels(<unsigned char*>port.data + offset, port.steps[1], inner.data,
                                 inner.j_step, depth)
                else:
                    for c in range(depth):
                        scale_pixels(<unsigned char*>port.data + offset + c * port.steps[1],
                                     pixel_step, inner.data + c * inner.j_step, inner.i_step, run)


cdef class Flatten(Op):
    """Lays an image out as one row in CHW order or, `backward`, the row as an image."""

    cdef Tensor image, row
    cdef bint backward

    def __init__(self, Tensor image, Tensor row, bint backward):
        self.image, self.row, self.backward = image, row, backward
        self.tensors = (image, row)
        self.cost = 0.4 * row.count * row.size
        self.max_parts = max(1, image.height * image.width // 64)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index pixels = self.image.height * self.image.width, pitch = self.image.pitch, n, i
        cdef Span mine = share(pixels, job.part, job.parts)
        cdef Grid image, row
        for n in range(job.count):
            image = roomy_grid(at(self.image, job) + n * self.image.size + mine.start * pitch,
                               pitch)
            row = grid(at(self.row, job) + n * self.row.size + mine.start, 1, pixels)
            if self.backward:
                move(row, image, mine.stop - mine.start, self.image.channels)
            else:
                if not self.row.local and job.parts == 1:  # a weight gradient has shared it out
                    for i in range(0, self.row.size, 16):
                        claim(row.data + i)
                move(image, row, mine.stop - mine.start, self.image.channels)
