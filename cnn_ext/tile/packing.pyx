# Weights, laid out as the B of a Product (see tile.pxd).

from cnn_ext.engine cimport Index, Job, Op, Span, ceil_div, share
from cnn_ext.tile.product cimport packed_size, panel_step
from cnn_ext.tile.tile cimport PANEL
from cnn_ext.vectors.copying cimport Grid, grid, move
from cnn_ext.vectors.simd cimport real


cdef class PackWeights(Op):
    """Lays the chosen taps out as the B of a Product: [group][panel][tap][channel][column].

    `transposed` swaps in and out channels, for dx. `scale` folds a batch norm in.
    """

    def __init__(self, const real[:, :, ::1] weight, Index outputs, Index groups,
                 const Index[::1] taps, bint transposed, const real[::1] scale or None, allocate):
        self.weight, self.taps = weight, taps
        self.scale, self.scaled = scale, scale is not None
        self.groups, self.outputs, self.transposed = groups, outputs // groups, transposed
        self.depth = self.outputs if transposed else weight.shape[1]
        self.columns = weight.shape[1] if transposed else self.outputs
        self.target = self.packed = allocate(self.packed_reals() + PANEL)
        self.whole, self.cost = True, 0.5 * self.target.shape[0]
        self.max_parts = groups * ceil_div(self.columns, PANEL)

    cdef Index packed_reals(self):
        return self.groups * packed_size(self.taps.shape[0] * self.depth, self.columns)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_parts, job.part, job.parts)
        cdef Index size = self.taps.shape[0] * self.depth * panel_step(self.columns), panel
        for panel in range(mine.start, mine.stop):
            self.pack_panel(panel, &self.target[panel * size])

    cdef void pack_panel(self, Index panel, real* target) noexcept nogil:
        cdef Index panels = ceil_div(self.columns, PANEL), pitch = self.weight.shape[2]
        cdef Index output = panel // panels * self.outputs, column = panel % panels * PANEL
        cdef Index width = min(self.columns - column, <Index>PANEL), step = panel_step(self.columns)
        cdef Index tap, k, n
        cdef Grid source
        for tap in range(self.taps.shape[0]):
            if self.transposed:
                source = grid(&self.weight[self.taps[tap], column, output], 1, pitch)
            else:
                source = grid(&self.weight[self.taps[tap], 0, output + column], pitch, 1)
            move(source, grid(target + tap * self.depth * step, step, 1), self.depth, width)
        if self.scaled:
            for k in range(self.taps.shape[0] * self.depth):
                for n in range(width):
                    target[k * step + n] *= self.scale[output + column + n]
