# Weights, laid out as the B of a Product (see tile.pxd).

from cnn_ext.engine cimport Index, Job, Op, Span, Tensor, ceil_div, share
from cnn_ext.tile.product cimport panel_step
from cnn_ext.tile.tile cimport PANEL
from cnn_ext.vectors.bfloat16 cimport pair_rows
from cnn_ext.vectors.copying cimport Grid, grid, move
from cnn_ext.vectors.simd cimport at, real


cdef class PackWeights(Op):
    """Lays the chosen taps out as the B of a Product: [group][panel][tap][channel][column].

    `transposed` swaps in and out channels, for dx. `scale`, which repeats along the columns, folds
    a batch norm in. In `bfloat16`, neighbouring channels are paired. Without `allocate`, it is not
    run: the convolution has each band packed on demand, into memory that is still in cache.
    """

    def __init__(self, const real[:, :, ::1] weight, Index outputs, Index groups,
                 const Index[::1] taps, bint transposed, const real[::1] scale or None, allocate,
                 bint bfloat16=False):
        self.weight, self.taps, self.bfloat16 = weight, taps, bfloat16
        self.scale, self.scaled = scale, scale is not None
        self.groups, self.outputs, self.transposed = groups, outputs // groups, transposed
        self.depth = self.outputs if transposed else weight.shape[1]
        self.columns = weight.shape[1] if transposed else self.outputs
        self.rows = self.band = ceil_div(self.depth, 1 + bfloat16)
        self.on_demand, self.bands = allocate is None, 1
        self.measure()
        self.whole, self.max_parts = True, groups * ceil_div(self.columns, PANEL)
        self.panel_size = self.bands * self.band_size
        self.size = self.max_parts * self.panel_size
        self.scratch, self.cost = Tensor(1, self.room), 0.5 * self.size
        if not self.on_demand:
            self.target = self.packed = allocate(self.size + PANEL)

    cdef void measure(self):
        self.band_size = self.taps.shape[0] * self.rows * panel_step(self.columns)
        self.room = self.bfloat16 * self.depth * panel_step(self.columns)

    cdef void run(self, const Job* job) noexcept nogil:
        cdef Span mine = share(self.max_parts * self.bands, job.part, job.parts)
        cdef Index i
        for i in range(mine.start, mine.stop):
            self.pack(i // self.bands, i % self.bands, &self.target[i * self.band_size],
                      at(self.scratch, job))

    cdef Span next_columns(self, Span last, Span columns) noexcept nogil:
        """Those of `columns` after `last` that one call of `ready` gives."""
        return Span(last.stop, min(last.stop + PANEL, columns.stop) if self.on_demand
                    else columns.stop)

    cdef const real* ready(self, Index panel, Index band, real* room) noexcept nogil:
        """On demand, `room` must hold a band and the temporaries."""
        if not self.on_demand:
            return &self.target[panel * self.panel_size + band * self.band_size]
        self.pack(panel, band, room, room + self.band_size)
        return room

    cdef void pack(self, Index panel, Index band, real* target, real* room) noexcept nogil:
        cdef Index step = panel_step(self.columns), tap, k
        for tap in range(self.taps.shape[0]):
            self.copy_tap(panel, tap, Span(0, self.depth), room if self.bfloat16 else target)
            for k in range(self.rows if self.bfloat16 else 0):
                pair_rows(room + 2 * k * step, room + (2 * k + 1) * step, target + k * step, step,
                          step if 2 * k + 1 < self.depth else 0)
            target += self.rows * step

    cdef void copy_tap(self, Index panel, Index tap, Span channels, real* target) noexcept nogil:
        cdef Index panels = ceil_div(self.columns, PANEL), pitch = self.weight.shape[2]
        cdef Index output = panel // panels * self.outputs, column = panel % panels * PANEL
        cdef Index width = min(self.columns - column, <Index>PANEL), step = panel_step(self.columns)
        cdef Index first = channels.start, depth = channels.stop - first, k, n
        cdef Grid source
        cdef real factors[PANEL]
        if self.transposed:
            source = grid(&self.weight[self.taps[tap], column, output + first], 1, pitch)
        else:
            source = grid(&self.weight[self.taps[tap], first, output + column], pitch, 1)
        move(source, grid(target, step, 1), depth, width)
        if self.scaled:
            column += panel // panels * self.columns
            for n in range(width):
                factors[n] = self.scale[(column + n) % self.scale.shape[0]]
            for k in range(depth):
                for n in range(width):
                    target[k * step + n] *= factors[n]
