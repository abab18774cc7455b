"""The table of layers. An entry draws (layer, one sample's shape); every property runs on it."""

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from support.porting import expression
from support.sizes import (
    CHANNELS,
    FEATURES,
    FEW,
    SIDES,
    any_shape,
    around,
    image,
    pick,
    signal,
    two,
)

import cnn

LAYERS = {}


def entry(function):
    LAYERS[function.__name__] = st.composite(function)()
    return function


def convolution(draw, inputs, outputs, groups=1):
    kernel = draw(st.sampled_from([(3, 3), (1, 1), two(draw, 1, 5), (7, 2)]))
    stride, dilation = (draw(st.sampled_from([1, two(draw, 1, 3)])) for _ in range(2))
    padding = draw(st.sampled_from([two(draw, 0, 4), "same", "valid"]))
    bias = draw(st.booleans())
    layer = cnn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias)
    return layer, image(draw, inputs)


@entry
def dense_convolution(draw):
    return convolution(draw, draw(CHANNELS), draw(CHANNELS))


@entry
def first_convolution(draw):
    return convolution(draw, draw(st.integers(1, 8)), draw(FEW))


@entry
def narrowing_convolution(draw):
    inputs, outputs = draw(CHANNELS), draw(st.integers(1, 3))
    layer = cnn.Conv2d(inputs, outputs, two(draw, 1, 7), two(draw, 1, 3), two(draw, 0, 3))
    return layer, image(draw, inputs)


@entry
def strip_convolution(draw):
    inputs, outputs = (draw(st.sampled_from([1, 3, 4, 2, 7, 8, 16])) for _ in range(2))
    kernel = draw(st.sampled_from([3, 5, 1, 2])), draw(st.sampled_from([3, 5]))
    layer = cnn.Conv2d(inputs, outputs, kernel, padding=two(draw, 0, 3), bias=draw(st.booleans()))
    return layer, (inputs, draw(SIDES), draw(st.integers(6, 30)))


@entry
def grouped_convolution(draw):
    groups = draw(st.integers(2, 5))
    return convolution(draw, groups * draw(FEW), groups * draw(FEW), groups)


@entry
def depthwise_convolution(draw):
    channels = draw(CHANNELS)
    return convolution(draw, channels, channels * draw(st.sampled_from([1, 1, 2])), channels)


@entry
def square_depthwise_convolution(draw):
    channels, kernel = draw(CHANNELS), draw(st.sampled_from([3, 5, 7]))
    stride, padding = draw(st.integers(1, 2)), draw(st.integers(0, kernel // 2))
    return cnn.Conv2d(channels, channels, kernel, stride, padding, 1, channels), image(
        draw, channels
    )


@entry
def depthwise_convolution_in_a_model(draw):
    """Only there are its channels padded."""
    layer, shape = draw(LAYERS["depthwise_convolution"])
    return cnn.Sequential(layer), shape


@entry
def winograd_convolution(draw):
    inputs, outputs = (draw(st.sampled_from([16, 17, 8, *around(32, 64), 80])) for _ in range(2))
    kernel, padding = draw(st.sampled_from([3, 5])), two(draw, 0, 5)
    layer = cnn.Conv2d(
        inputs, outputs, kernel, 1, padding, pick(draw, 1, 2), 1, draw(st.booleans())
    )
    return layer, (inputs, *two(draw, 6, 18))


@entry
def signal_convolution(draw):
    groups = pick(draw, 1, 1, 2, 17)
    inputs, outputs = (groups * (1 if groups > 2 else draw(FEW | st.just(33))) for _ in range(2))
    window = pick(draw, 3, 1, 2, 5, 16), pick(draw, 1, 2, 4), pick(draw, 1, 0, 5, "same")
    layer = cnn.Conv1d(inputs, outputs, *window, pick(draw, 1, 3), groups, draw(st.booleans()))
    return layer, signal(draw, inputs)


@entry
def transposed_convolution(draw):
    groups, axes = pick(draw, 1, 1, 1, 2, 17), pick(draw, 2, 2, 1)
    inputs, outputs = (groups * (1 if groups > 2 else draw(FEW | st.just(33))) for _ in range(2))
    kernel, stride, padding = (two(draw, *span)[:axes] for span in ((1, 5), (1, 3), (0, 2)))
    kernel, stride, padding = pick(draw, (kernel, stride, padding), (2, 2, 0), (4, 2, 1), (3, 1, 1))
    dilation = pick(draw, 1, 1, 2)
    extra = draw(st.integers(0, max(np.min(stride), dilation) - 1))
    arguments = inputs, outputs, kernel, stride, padding, extra, groups, draw(st.booleans())
    kind = cnn.ConvTranspose2d if axes == 2 else cnn.ConvTranspose1d
    return kind(*arguments, dilation), (inputs, *two(draw, 1, 13)[:axes])


@entry
def padding(draw):
    """Its images are large enough to reflect."""
    ends, shape = (*two(draw, 0, 3), *two(draw, 0, 3)), (draw(CHANNELS), *two(draw, 4, 9))
    mode = pick(draw, "reflect", "replicate", "circular")
    layers = [kind(ends) for kind in (cnn.ZeroPad2d, cnn.ReflectionPad2d, cnn.ReplicationPad2d)]
    layers += [cnn.Conv2d(shape[0], 5, 3, padding=ends[:2], padding_mode=mode)]
    layers += [expression(f"F.pad(x, {(*ends, *two(draw, 0, 17))}, value=1.5)")]
    layers += [cnn.ZeroPad2d((-1, 2, 1, -2)), cnn.ConstantPad2d(ends, -2)]
    for_signals = cnn.ConstantPad1d(ends[:2], 0.5), cnn.ReflectionPad1d(ends[:2])
    return pick(draw, *((one, shape) for one in layers), *((one, shape[:2]) for one in for_signals))


@entry
def linear_on_the_last_axis(draw):
    shape = pick(draw, image, signal)(draw)
    channels_last = expression("self.fc(x.transpose(1, -1))", fc=f"nn.Linear({shape[0]}, 17)")
    return pick(draw, channels_last, cnn.Linear(shape[-1], draw(FEW))), shape


@entry
def linear(draw):
    inputs = draw(FEATURES)
    return cnn.Linear(inputs, draw(CHANNELS | st.just(257)), draw(st.booleans())), (inputs,)


@entry
def flatten(draw):
    return cnn.Flatten(), any_shape(draw)


@entry
def shuffle(draw):
    factor, (channels, height, width) = pick(draw, 2, 3, 1), image(draw, draw(FEW))
    return pick(
        draw,
        (cnn.PixelShuffle(factor), (channels * factor**2, height, width)),
        (cnn.PixelUnshuffle(factor), (channels, height * factor, width * factor)),
        (cnn.ChannelShuffle(factor), (channels * factor, height, width)),
        (cnn.Unflatten(1, (channels, height, width)), (channels * height * width,)),
    )


@entry
def movement(draw):
    shape, dim = image(draw), pick(draw, 1, 2, 3)
    start, step = draw(st.integers(0, shape[dim - 1] - 1)), pick(draw, 1, 2, 3)
    text = pick(
        draw,
        f"torch.cat([x, x.tanh(), x], {dim})",
        f"x[{':, ' * dim}{start}::{step}]",
        f"x.permute(0, *{draw(st.permutations([1, 2, 3]))})",
        f"x.narrow({dim}, {start}, 1).expand_as(x)",
        f"x.flatten({min(dim, 2)}, {min(dim, 2) + 1})",
    )
    return pick(draw, *[expression(text)] * 9, cnn.Identity()), shape


@entry
def upsample(draw):
    """Its scales are exact in binary: elsewhere PyTorch's nearest pixel depends on the dtype."""
    axes = pick(draw, 2, 2, 1)
    mode = pick(draw, "nearest", "nearest-exact", *["linear" if axes == 1 else "bilinear"] * 2)
    size, scale = pick(draw, (None, 2), (two(draw, 1, 10)[:axes], None), (None, 4), (None, 0.5))
    corners = draw(st.booleans()) if "linear" in mode else None
    layers = [cnn.Upsample(size, scale, mode, corners)] * 4
    if axes == 2:
        layers += [cnn.UpsamplingNearest2d(size, scale), cnn.UpsamplingBilinear2d(size, scale)]
    return pick(draw, *layers), (draw(CHANNELS), *two(draw, 2, 9)[:axes])


def window(draw):
    kernel = two(draw, 1, 5)
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    stride = draw(st.sampled_from([None, two(draw, 1, 4)]))
    return kernel, stride, padding


@entry
def halving_pool(draw):
    kind = draw(st.sampled_from([cnn.MaxPool2d, cnn.AvgPool2d]))
    return kind(2, ceil_mode=draw(st.booleans())), image(draw)


@entry
def max_pool(draw):
    layer = cnn.MaxPool2d(*window(draw), two(draw, 1, 2), ceil_mode=draw(st.booleans()))
    _, *sides = shape = image(draw)
    assume(min(sides) > 1 or layer.dilation == (1, 1))  # else a window could miss the image
    return layer, shape


@entry
def average_pool(draw):
    options = draw(st.booleans()), draw(st.booleans()), draw(st.sampled_from([None, None, 3]))
    return cnn.AvgPool2d(*window(draw), *options), image(draw)


@entry
def adaptive_pool(draw):
    sizes = st.sampled_from([1, 1, 2, 3, 7, None])
    kind = pick(draw, cnn.AdaptiveAvgPool2d, cnn.AdaptiveMaxPool2d)
    return kind((draw(sizes), draw(sizes))), image(draw)


@entry
def signal_pool(draw):
    kernel = draw(st.integers(1, 5))
    window = kernel, pick(draw, None, 1, 3), draw(st.integers(0, kernel // 2))
    layers = [k(*window, ceil_mode=draw(st.booleans())) for k in (cnn.MaxPool1d, cnn.AvgPool1d)]
    layers += [k(pick(draw, 1, 3, 7)) for k in (cnn.AdaptiveMaxPool1d, cnn.AdaptiveAvgPool1d)]
    return pick(draw, *layers), signal(draw)


@entry
def reduction(draw):
    shape = any_shape(draw)
    dims = tuple(draw(st.sets(st.integers(1, len(shape)), min_size=1)))
    return expression(f"x.{pick(draw, 'mean', 'sum', 'amax')}({dims}, keepdim=True)"), shape


@entry
def arithmetic(draw):
    """The other operand is a weight or a part of x, broadcast over any of the axes."""
    shape = any_shape(draw)
    sizes = tuple(pick(draw, size, 1) for size in shape)
    part = f"x[:, {', '.join(f':{size}' for size in sizes)}].tanh()"
    a, b = draw(st.permutations(["x", pick(draw, part, "self.weight")]))
    forms = "{} + {}", "{} - {}", "{} * {}", "{} / ({}.abs() + 0.5)"
    form = pick(draw, *forms, "torch.maximum({}, {})", "torch.minimum({}, {})")
    return expression(form.format(a, b), weight=f"nn.Parameter(torch.ones({sizes}))"), shape


@entry
def function(draw):
    positive = "(x * x + 0.5)"
    texts = [f"{positive}.{call}" for call in ("sqrt()", "rsqrt()", "log()", "pow(0.7)")]
    texts += ["-x", "(x / 4).exp()", "x**3", "x.clamp(-1, 2)", "2 - x / 3"]
    return expression(pick(draw, *texts)), any_shape(draw)


@entry
def rectifier(draw):
    layers = [cnn.ReLU(), cnn.ReLU6(), cnn.LeakyReLU(), cnn.LeakyReLU(-2)]
    return draw(st.sampled_from(layers)), any_shape(draw)


@entry
def piecewise_activation(draw):
    shape = any_shape(draw)
    layers = cnn.Hardswish(), cnn.Hardsigmoid(), cnn.Hardtanh(-2, 1), cnn.ELU(0.7)
    return pick(draw, *layers, cnn.PReLU(shape[0]), cnn.PReLU()), shape


@entry
def smooth_activation(draw):
    layers = [cnn.Sigmoid(), cnn.Tanh(), cnn.SiLU(), cnn.GELU(), cnn.GELU("tanh")]
    return pick(draw, *layers, cnn.Mish(), cnn.Softplus(), cnn.Softplus(0.5)), any_shape(draw)


@entry
def softmax(draw):
    shape = any_shape(draw)
    return pick(draw, cnn.Softmax, cnn.LogSoftmax)(pick(draw, 1, 1, -1)), shape


@entry
def dropout(draw):
    p = draw(st.sampled_from([0.5, 0.1, 0, 1]))
    kinds = (cnn.Dropout, any_shape), (cnn.Dropout2d, image), (cnn.StochasticDepth, any_shape)
    kind, shape = pick(draw, *kinds, (cnn.Dropout1d, signal))
    return kind(p), shape(draw)


@entry
def batch_norm(draw):
    shape = any_shape(draw)
    kind = cnn.BatchNorm2d if len(shape) == 3 else cnn.BatchNorm1d
    momentum = draw(st.sampled_from([0.1, 1, None]))
    layer = kind(shape[0], draw(st.sampled_from([1e-3, 0.5])), momentum, draw(st.booleans()))
    layer.frozen = draw(st.integers(0, 3)) == 3
    return layer, shape


@entry
def batch_norm_in_a_model(draw):
    """Alone, it mostly runs on other kernels."""
    layer, shape = draw(LAYERS["batch_norm"])
    return cnn.Sequential(layer), shape


@entry
def group_norm(draw):
    groups, eps, affine = draw(FEW), pick(draw, 0.01, 0.5), draw(st.booleans())
    channels, sides = groups * pick(draw, 1, 2, 3, 16), two(draw, 2, 9)[: pick(draw, 2, 1)]
    instance = cnn.InstanceNorm2d if len(sides) == 2 else cnn.InstanceNorm1d
    layers = cnn.GroupNorm(groups, channels, eps, affine), instance(channels, eps, affine=affine)
    return pick(draw, *layers), (channels, *sides)


@entry
def layer_norm(draw):
    shape, options = (
        any_shape(draw),
        (pick(draw, 0.01, 0.5), *draw(st.tuples(*[st.booleans()] * 2))),
    )
    layer = cnn.LayerNorm(shape[draw(st.integers(0, len(shape) - 1)) :], *options)
    over_channels = expression("self.ln(x.transpose(1, -1))", ln=f"nn.LayerNorm({shape[0]}, 0.1)")
    return pick(draw, layer, over_channels), shape


@entry
def normalize(draw):
    shape = any_shape(draw)
    count = draw(st.sampled_from([shape[0], 1]))
    return cnn.Normalize(np.linspace(-1, 2, count), np.linspace(0.3, 3, count)), shape


@entry
def residual(draw):
    shape = image(draw, draw(FEW))
    outputs, stride = draw(st.sampled_from([(shape[0], 1), (draw(FEW), 2)]))
    body = cnn.Sequential(cnn.Conv2d(shape[0], outputs, 3, stride, 1), cnn.Tanh())
    return cnn.Residual(body, cnn.Conv2d(shape[0], outputs, 1, 2) if stride == 2 else None), shape


@entry
def sequential(draw):
    shape = image(draw, draw(FEW))
    features = cnn.Sequential(cnn.Conv2d(shape[0], draw(FEW), 2, padding=1), cnn.SiLU())
    layers = features, cnn.Sequential(), cnn.Flatten(), cnn.Linear(None, draw(FEW))
    return cnn.Sequential(*layers), shape
