# Copies between the caller's NCHW arrays and the kernels' [row][column][channel] tensors.

from cnn_ext.engine cimport Index, Job, Op, Port, Span, Tensor, share
from cnn_ext.vectors.copying cimport Grid, grid, move, roomy_grid
from cnn_ext.vectors.simd cimport LANES, at, claim, load, real, store

cdef void scale_pixels(const unsigned char* source, Index source_step, real* target,
                       Index target_step, Index count) noexcept nogil:
    cdef Index i
    if source_step == 1 and target_step == 1:  # the compiler vectorises this case
        for i in range(count):
            target[i] = <real>source[i] / <real>255
    else:
        for i in range(count):
            target[i * target_step] = <real>source[i * source_step] / <real>255


cdef void move_pixels(Grid source, Grid target, Index pixels, Index channels) noexcept nogil:
    """`move`, but a few channels go as a whole vector, which spills into padding or the next."""
    cdef Index whole = 0, i
    if (source.j_step == 1 and target.j_step == 1 and 1 < channels < LANES
            and (source.roomy or target.roomy) and min(source.i_step, target.i_step) == channels):
        whole = max(pixels - LANES // channels, 0)
        for i in range(whole):
            store(target.data + i * target.i_step, load(source.data + i * source.i_step))
        source.data += whole * source.i_step
        target.data += whole * target.i_step
    move(source, target, pixels - whole, channels)


cdef class Transfer(Op):
    """Fills a tensor from one of the caller's arrays or, with `outward`, the array from it.

    `image` has the array's sizes. It is the tensor itself, unless that is the image flattened.
    `axes` says which of the array's axes are the image's channels, rows and columns.
    """

    cdef Tensor tensor, image
    cdef Index port
    cdef Index axes[3]
    cdef bint outward

    def __init__(self, Tensor tensor, Tensor image, Index port, bint outward, tuple axes):
        self.tensor, self.image, self.port, self.outward = tensor, image, port, outward
        self.tensors, self.axes = (tensor,), axes
        self.cost = 0.5 * tensor.count * tensor.size
        self.max_parts = max(image.height, image.channels // 1024)

    cdef Port turned(self, const Port* ports) noexcept nogil:
        cdef Port port = ports[self.port]
        cdef int axis
        for axis in range(3):
            port.steps[1 + axis] = ports[self.port].steps[1 + self.axes[axis]]
        return port

    cdef void attach(self, const Port* ports) noexcept nogil:
        cdef Port port = self.turned(ports)
        cdef Index height = self.image.height, width = self.image.width, pitch = self.tensor.pitch
        cdef Index channel_step = 1
        cdef char* borrowed = NULL
        if self.image is not self.tensor:
            channel_step, pitch = height * width, 1
        if (self.tensor.borrowable and not port.pixels
                and (port.single or port.steps[0] == self.tensor.size)
                and (self.image.channels == 1 or port.steps[1] == channel_step)
                and (height == 1 or port.steps[2] == width * pitch)
                and (width == 1 or port.steps[3] == pitch)):
            borrowed = port.data
        if self.tensor.borrowed != borrowed:  # a write would take the line from the other cores
            self.tensor.borrowed = borrowed

    cdef void run(self, const Job* job) noexcept nogil:
        if self.tensor.borrowed:
            return
        cdef Port port = self.turned(job.ports)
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
                        move_pixels(inner, outer, run, depth)
                    else:
                        move_pixels(outer, inner, run, depth)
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
