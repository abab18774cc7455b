"""Random graphs, drawn as the text of a PyTorch class, so that a failure prints its own program.

Each step takes some of the tensors made so far and adds lines that make more. Shapes are worked out
here, apart from the product. Divisors and variances are kept away from zero.
"""

import math
import random
from typing import NamedTuple

from hypothesis import strategies as st
from support import porting

CHANNELS = [3, 1, 2, 4, 5, 8, 16, 17, 32]
LARGEST_SAMPLE = 4000  # values


class Tensor(NamedTuple):
    name: str
    shape: tuple  # of one sample

    def __format__(self, spec):
        return self.name


class Program(NamedTuple):
    text: str
    input_shapes: list
    output_shapes: list
    frozen: list  # names of layers and parameters

    def __repr__(self):
        return f"\n{self.text}# inputs {self.input_shapes}, frozen {self.frozen}\n"


class Writer:
    def __init__(self, seed):
        self.random, self.tensors = random.Random(seed), []
        self.members, self.lines, self.weighted = [], [], []
        self.calls = []  # (layer, input shape, output shape), to use a layer again

    def pick(self, *options):
        return self.random.choice(options)

    def any_tensor(self, fits=lambda shape: True):
        """Mostly the newest, so that graphs are deep as well as wide."""
        fitting = [tensor for tensor in reversed(self.tensors) if fits(tensor.shape)]
        return self.pick(*fitting[:1] * 2 * len(fitting), *fitting)

    def axis(self, x):
        return self.pick(*range(len(x.shape)))

    def let(self, expression, shape):
        self.tensors.append(Tensor(f"t{len(self.tensors)}", tuple(shape)))
        self.lines.append(f"{self.tensors[-1]} = {expression}")
        return self.tensors[-1]

    def member(self, constructor, weighted=True):
        name = f"m{len(self.members)}"
        self.members.append(f"self.{name} = {constructor}")
        self.weighted += [name] * weighted
        return f"self.{name}"

    def layer(self, constructor, x, shape=None, weighted=True):
        self.calls.append((self.member(f"nn.{constructor}", weighted), x.shape, shape or x.shape))
        return self.let(f"{self.calls[-1][0]}({x})", shape or x.shape)


STEPS = []


def step(*ranks, times=1):
    """Registers a step for samples of these ranks, or of any. `times` makes it more common."""

    def register(function):
        STEPS.extend([(function, ranks)] * times)
        return function

    return register


def replaced(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


@step(2, 3, times=4)
def convolve(w, x, outputs=None):
    channels, *sides = x.shape
    kernel, stride = w.pick(3, 1, 5), 1 if outputs else w.pick(1, 1, 2)
    outputs = outputs or w.pick(channels, *CHANNELS)
    groups = w.pick(1, 1, math.gcd(channels, outputs))
    arguments = f"{channels}, {outputs}, {kernel}, {stride}, {kernel // 2}, 1, {groups}"
    shape = (outputs, *((n - 1) // stride + 1 for n in sides))
    return w.layer(f"Conv{len(sides)}d({arguments}, {w.pick(True, False)})", x, shape)


@step(2, 3)
def convolve_transposed(w, x):
    (channels, *sides), outputs = x.shape, w.pick(*CHANNELS[:6])
    arguments = f"{channels}, {outputs}, {w.pick('2, 2', '4, 2, 1', '3, 2, 1, 1')}"
    w.layer(f"ConvTranspose{len(sides)}d({arguments})", x, (outputs, *(2 * n for n in sides)))


@step(times=2)
def linear(w, x, outputs=None):
    outputs = outputs or w.pick(x.shape[-1], *CHANNELS)
    return w.layer(f"Linear({x.shape[-1]}, {outputs})", x, (*x.shape[:-1], outputs))


@step(1, 2, 3, times=2)
def batch_norm(w, x):
    kind = "BatchNorm2d" if len(x.shape) == 3 else "BatchNorm1d"
    return w.layer(f"{kind}({x.shape[0]}, eps=0.125)", x)


@step(1, 2, 3)
def other_norm(w, x):
    groups = w.pick(1, x.shape[0], math.gcd(x.shape[0], 4))
    w.layer(
        w.pick(f"GroupNorm({groups}, {x.shape[0]}, 0.125)", f"LayerNorm({x.shape[-1]}, 0.125)"), x
    )


@step(3, times=3)
def block(w, x):
    """Sequences that the passes fuse, whose inner values other steps may then use as well."""
    y = convolve(w, x, w.pick(x.shape[0], *CHANNELS))
    if w.pick(True, False):
        y = batch_norm(w, y)
    if y.shape == x.shape and w.pick(True, False):
        y = w.let(f"{y} + {x}", y.shape)
    y = w.let(f"F.{w.pick('relu', 'relu', 'relu6', 'silu', 'hardswish')}({y})", y.shape)
    if min(y.shape[1:]) > 1 and w.pick(True, False):
        w.let(f"F.max_pool2d({y}, 2)", (y.shape[0], *(n // 2 for n in y.shape[1:])))


@step(times=3)
def use_a_layer_again(w, x):
    if w.calls:
        layer, before, after = w.pick(*reversed(w.calls))
        w.let(f"{layer}({w.any_tensor(lambda shape: shape == before)})", after)


@step()
def leave_a_layer_unused(w, x):
    w.member(w.pick("nn.Linear(3, 2)", "nn.BatchNorm2d(2)", "nn.Parameter(torch.ones(3))"))


POINTWISE = [
    *(f"F.{name}(X)" for name in ["relu", "leaky_relu", "elu", "gelu", "mish", "hardsigmoid"]),
    *("torch.tanh(X)", "X.sigmoid()", "-X", "X * 0.5", "1 - X", "X / 3 + 1", "X.abs()"),
    *("X.clamp(-1, 2)", "X.tanh() * X", "(X * X + 1).rsqrt()", "torch.log(X**2 + 1)"),
]


@step(times=3)
def pointwise(w, x):
    w.let(w.pick(*POINTWISE).replace("X", x.name), x.shape)


@step()
def softmax(w, x):
    w.let(f"F.{w.pick('softmax', 'log_softmax')}({x}, {w.axis(x) + 1})", x.shape)


@step()
def dropout(w, x):
    kind = w.pick("Dropout", "Dropout2d") if len(x.shape) == 3 else "Dropout"
    w.layer(f"{kind}(0.25)", x, weighted=False)


def broadcasts(a, b):
    return len(a) == len(b) and all(m == n or 1 in (m, n) for m, n in zip(a, b, strict=True))


def combine(w, a, b):
    a, b = w.pick((a, b), (b, a))
    forms = "{} + {}", "{} * {}.tanh()", "{} - {}", "{} / ({}.abs() + 1)", "torch.maximum({}, {})"
    w.let(w.pick(*forms).format(a, b), map(max, a.shape, b.shape))


@step(times=4)
def join(w, x):
    others = [t for t in w.tensors if t is not x and broadcasts(t.shape, x.shape)]
    combine(w, x, w.pick(*others, x))


@step(times=2)
def join_a_parameter(w, x):
    shape = tuple(w.pick(n, 1) for n in x.shape)
    parameter = w.member(f"nn.Parameter(torch.ones({w.pick((1, *shape), shape)}))")
    for _ in range(w.pick(1, 1, 2)):
        combine(w, w.any_tensor(lambda other: other == x.shape), Tensor(parameter, shape))


@step(times=2)
def reduce(w, x):
    axes = sorted({w.axis(x), w.axis(x)})
    keep = len(axes) == len(x.shape) or w.pick(True, False)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes]
    dims = tuple(axis + 1 for axis in axes)
    y = w.let(f"{x}.{w.pick('mean', 'sum', 'amax')}({dims}, keepdim={keep})", shape)
    if keep and w.pick(True, False):
        combine(w, x, y)


@step(times=4)
def concatenate(w, x):
    axis, parts = w.pick(0, w.axis(x)), [x]

    def fits(shape):
        return len(shape) > axis and replaced(shape, axis, x.shape[axis]) == x.shape

    for _ in range(w.pick(1, 2)):
        if axis == 0 and len(x.shape) < 4 and w.pick(True, False):
            (linear if len(x.shape) == 1 else convolve)(w, x, w.pick(*CHANNELS))
        part = w.any_tensor(fits)
        parts.insert(w.pick(0, len(parts)), part)
    shape = replaced(x.shape, axis, sum(part.shape[axis] for part in parts))
    w.let(f"torch.cat([{', '.join(part.name for part in parts)}], {axis + 1})", shape)


@step(times=2)
def cut(w, x):
    axis = w.pick(0, w.axis(x))
    size, leading = x.shape[axis], ":, " * (axis + 1)
    start, stride = w.pick(*range(size)), w.pick(1, 1, 2)
    stop = w.pick(*range(size, start, -1))
    index = f"{w.pick(start, start - size)}:{stop}:{stride}"
    w.let(f"{x}[{leading}{index}]", replaced(x.shape, axis, len(range(start, stop, stride))))
    if len(x.shape) > 1 and w.pick(False, False, True):
        w.let(f"{x}[{leading}{start}]", x.shape[:axis] + x.shape[axis + 1 :])


@step()
def chunk(w, x):
    axis = w.pick(0, w.axis(x))
    if (size := x.shape[axis]) > 1:
        half = (size + 1) // 2
        call = w.pick(f"chunk(2, {axis + 1})", f"split([{half}, {size - half}], {axis + 1})")
        w.let(f"{x}.{call}[0]", replaced(x.shape, axis, half))
        w.let(f"{x}.{call}[1]", replaced(x.shape, axis, size - half))


@step(2, 3, 4, times=2)
def permute(w, x):
    axes = w.random.sample(range(len(x.shape)), len(x.shape))
    dims = ", ".join(str(axis + 1) for axis in axes)
    w.let(f"{x}.permute(0, {dims})", [x.shape[axis] for axis in axes])


@step(times=2)
def reshape(w, x):
    size, factor = math.prod(x.shape), math.gcd(x.shape[0], 4)
    forms = [(f"torch.flatten({x}, 1)", (size,))]
    forms += [(f"{x}.reshape({x}.size(0), {x.shape[0]}, -1)", (x.shape[0], size // x.shape[0]))]
    if len(x.shape) < 4:
        axis, grouped = w.axis(x), (factor, x.shape[0] // factor, *x.shape[1:])
        forms += [(f"{x}.unsqueeze({axis + 2})", (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))]
        forms += [(f"{x}.reshape(-1, {factor}, {grouped[1]}, *{x}.shape[2:])", grouped)]
    if len(x.shape) == 3 and factor == 4:
        forms += [(f"F.pixel_shuffle({x}, 2)", (x.shape[0] // 4, 2 * x.shape[1], 2 * x.shape[2]))]
    w.let(*w.pick(*forms))


@step(2, 3, times=2)
def resize(w, x):
    (channels, *sides), d = x.shape, len(x.shape) - 1
    kind, mode = w.pick("max", "avg"), w.pick("nearest", "bilinear" if d == 2 else "linear")
    edges = w.pick("constant", "replicate", "circular")
    expression, sides = w.pick(
        (f"F.{kind}_pool{d}d({x}, 3, 2, 1)", [(n + 1) // 2 for n in sides]),
        (f"F.{kind}_pool{d}d({x}, 3, 1, 1)", sides),
        (f"F.adaptive_{kind}_pool{d}d({x}, 1)", [1] * d),
        (f"F.interpolate({x}, scale_factor=2, mode={mode!r})", [2 * n for n in sides]),
        (f"F.pad({x}, {(1, 0, 0, 1)[: 2 * d]}, {edges!r})", [n + 1 for n in sides]),
    )
    w.let(expression, (channels, *sides))


def write(seed, steps):
    """Each of `steps` seeds one step, or is 0 to leave it out."""
    w = Writer(seed)

    def any_shape():
        return w.pick(*CHANNELS), *(w.pick(*range(1, 10)) for _ in range(w.pick(2, 2, 2, 1, 0)))

    first = any_shape()
    shapes = w.pick([first], [first], [first, first], [first, any_shape()])
    w.tensors += (inputs := [Tensor(f"t{index}", shape) for index, shape in enumerate(shapes)])
    for place, choice in enumerate(steps):
        w.random.seed(f"{seed} {place} {choice}")
        if choice:
            x = w.any_tensor(lambda shape: math.prod(shape) <= LARGEST_SAMPLE)
            w.pick(*(step for step, ranks in STEPS if not ranks or len(x.shape) in ranks))(w, x)
    outputs = [w.tensors[-1], *w.random.choices(w.tensors, k=w.pick(0, 0, 1, 2))]
    w.lines.append("return " + ", ".join(output.name for output in outputs))
    text = porting.source(w.lines, w.members, ", ".join(x.name for x in inputs))
    frozen = [name for name in w.weighted if w.random.random() < 0.2]
    return Program(text, shapes, [output.shape for output in outputs], frozen)


# Choices that Hypothesis made itself would mostly be its simplest. It shrinks by leaving steps out.
PROGRAMS = st.builds(write, st.integers(0, 2**32), st.tuples(*[st.integers(0, 9)] * 9))
