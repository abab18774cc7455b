# Weights, laid out as the B of a Product (see tile.pxd).

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.tile.product cimport packed_size, panel_step
from cnn_ext.tile.tile cimport PANEL
from cnn_ext.vectors.bfloat16 cimport pair_rows
from cnn_ext.vectors.copying cimport Grid, grid, move
from cnn_ext.vectors.simd cimport at, real


cdef class PackWeights(Op):
    """Lays the chosen taps out as the B of a Product: [group][panel][tap][channel][column].

    `transposed` swaps in and out channels, for dx. `scale` folds a batch norm in. In `bfloat16`,
    neighbouring channels are paired.
    """

    def __init__(self, const real[:, :, ::1] weight, Index outputs, Index groups,
                 const Index[::1] taps, bint transposed, const real[::1] scale or None, allocate,
                 bint bfloat16=False):
        self.weight, self.taps, self.bfloat16 = weight, taps, bfloat16
        self.scale, self.scaled = scale, scale is not None
        self.groups, self.outputs, self.transposed = groups, outputs // groups, transposed
        self.depth = self.outputs if transposed else weight.shape[1]
        self.columns = weight.shape[1] if transposed else self.outputs
        self.rows = ceil_div(self.depth, 1 + bfloat16)
        self.target = self.packed = allocate(self.packed_reals() + PANEL)
        self.whole, self.cost = True, 0.5 * self.target.shape[0]
        self.max_parts = groups * ceil_div(self.columns, PANEL)

    cdef Index packed_reals(self) except -1:
        if self.bfloat16:
            self.scratch = Tensor(1, self.depth * panel_step(self.columns))
        return self.groups * packed_size(self.taps.shape[0] * self.rows, self.columns)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Index taps = self.taps.shape[0], step = panel_step(self.columns), i, k
        cdef Span mine = share(self.max_parts * taps, job.part, job.parts)
        cdef real* target
        cdef real* plain
        for i in range(mine.start, mine.stop):
            target = &self.target[i * self.rows * step]
            plain = at(self.scratch, job) if self.bfloat16 else target
            self.copy_tap(i // taps, i % taps, plain)
            for k in range(self.rows if self.bfloat16 else 0):
                pair_rows(plain + 2 * k * step, plain + (2 * k + 1) * step, target + k * step, step,
                          step if 2 * k + 1 < self.depth else 0)

    cdef void copy_tap(self, Index panel, Index tap, real* target) noexcept nogil:
        cdef Index panels = ceil_div(self.columns, PANEL), pitch = self.weight.shape[2]
        cdef Index output = panel // panels * self.outputs, column = panel % panels * PANEL
        cdef Index width = min(self.columns - column, <Index>PANEL), step = panel_step(self.columns)
        cdef Index k, n
        cdef Grid source
        if self.transposed:
            source = grid(&self.weight[self.taps[tap], column, output], 1, pitch)
        else:
            source = grid(&self.weight[self.taps[tap], 0, output + column], pitch, 1)
        move(source, grid(target, step, 1), self.depth, width)
        for k in range(self.depth if self.scaled else 0):
            for n in range(width):
                target[k * step + n] *= self.scale[output + column + n]
