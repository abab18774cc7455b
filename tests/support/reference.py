"""Every layer, loss and optimiser in naive float64 NumPy, sharing no code with the product.

A layer's function takes (layer, x, training) and returns y and `backward(dy) -> (dx, grads)`.
"""

import copy
import itertools
import math

import numpy as np


def run(layer, x, training=True):
    return globals()[type(layer).__name__](layer, np.asarray(x, np.float64), training)


def passes(layer, x, dy):
    """As `checks.passes`."""
    y, backward = run(layer, x)
    dx, grads = backward(dy.astype(np.float64))
    results = {"inference": run(layer, x, training=False)[0], "y": y, "dx": dx}
    return results if layer.frozen else results | grads


def state_of(layer):
    return {key: value.astype(np.float64) for key, value in layer.state_dict().items()}


def conv_padding(layer, shape):
    """((top, bottom), (left, right)) for an input of (height, width)."""
    if layer.padding != "same":
        return [(0, 0)] * 2 if layer.padding == "valid" else [(p, p) for p in layer.padding]
    totals = [
        max((math.ceil(n / s) - 1) * s + d * (k - 1) + 1 - n, 0)
        for n, k, s, d in zip(shape, layer.kernel_size, layer.stride, layer.dilation, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def Conv2d(layer, x, training):
    state, groups = state_of(layer), layer.groups
    (top, _), (left, _) = padding = conv_padding(layer, x.shape[2:])
    padded = np.pad(x, [(0, 0), (0, 0), *padding])
    padded = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    weight = state["weight"].reshape(groups, -1, *state["weight"].shape[1:])
    (sh, sw), (dh, dw), (kh, kw) = layer.stride, layer.dilation, layer.kernel_size
    height = len(range(0, padded.shape[3] - dh * (kh - 1), sh))
    width = len(range(0, padded.shape[4] - dw * (kw - 1), sw))
    if not height or not width:
        raise ValueError("no output")
    taps = list(itertools.product(range(kh), range(kw)))

    def under(array, i, j):
        """What tap (i, j) meets, as [sample, group, channel, output row, output column]."""
        return array[..., i * dh :: sh, j * dw :: sw][..., :height, :width]

    def as_columns(array):
        return array.reshape(len(x), groups, -1, height * width)

    y = sum(weight[..., i, j] @ as_columns(under(padded, i, j)) for i, j in taps)
    y = y.reshape(len(x), -1, height, width) + np.reshape(state.get("bias", 0), (-1, 1, 1))

    def backward(dy):
        dpadded, dweight, columns = np.zeros_like(padded), np.zeros_like(weight), as_columns(dy)
        for i, j in taps:
            dweight[..., i, j] = (columns @ as_columns(under(padded, i, j)).mT).sum(axis=0)
            target = under(dpadded, i, j)
            target += (weight[..., i, j].mT @ columns).reshape(target.shape)
        dx = dpadded[..., top : top + x.shape[2], left : left + x.shape[3]].reshape(x.shape)
        grads = {"weight": dweight.reshape(state["weight"].shape), "bias": dy.sum(axis=(0, 2, 3))}
        return dx, {key: grads[key] for key in state}

    return y, backward


def Linear(layer, x, training):
    state = state_of(layer)

    def backward(dy):
        grads = {"weight": dy.T @ x, "bias": dy.sum(axis=0)}
        return dy @ state["weight"], {key: grads[key] for key in state}

    return x @ state["weight"].T + state.get("bias", 0), backward


def Flatten(layer, x, training):
    return x.reshape(len(x), -1), lambda dy: (dy.reshape(x.shape), {})


def pointwise(y, slope):
    return y, lambda dy: (dy * slope, {})


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def ReLU(layer, x, training):
    return pointwise(np.maximum(x, 0), x > 0)


def ReLU6(layer, x, training):
    return pointwise(np.clip(x, 0, 6), (x > 0) & (x < 6))


def LeakyReLU(layer, x, training):
    slope = np.where(x > 0, 1, layer.negative_slope)
    return pointwise(x * slope, slope)


def Sigmoid(layer, x, training):
    return pointwise(sigmoid(x), sigmoid(x) * sigmoid(-x))


def Tanh(layer, x, training):
    return pointwise(np.tanh(x), 1 - np.tanh(x) ** 2)


def SiLU(layer, x, training):
    return pointwise(x * sigmoid(x), sigmoid(x) * (1 + x * sigmoid(-x)))


def GELU(layer, x, training):
    if layer.approximate == "tanh":
        c = math.sqrt(2 / math.pi)
        t = np.tanh(c * (x + 0.044715 * x**3))
        cdf, density = (1 + t) / 2, (1 - t * t) * c * (1 + 3 * 0.044715 * x * x) / 2
    else:
        cdf = np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
        density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return pointwise(x * cdf, cdf + x * density)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=1, keepdims=True)


def Softmax(layer, x, training):
    y = np.exp(log_softmax(x))
    return y, lambda dy: (y * (dy - (dy * y).sum(axis=1, keepdims=True)), {})


def Dropout(layer, x, training):
    """Which values are kept is the layer's own choice, so a copy of it is asked."""
    if not training:
        return pointwise(x, 1)
    kept = copy.deepcopy(layer).forward(np.ones(x.shape)) != 0
    scale = kept / (1 - layer.p) if layer.p < 1 else 0
    return pointwise(x * scale, scale)


Dropout2d = Dropout


def per_channel(values, x):
    return np.reshape(values, (-1, *[1] * (x.ndim - 2)))


def Normalize(layer, x, training):
    std = per_channel(layer.std, x)
    return pointwise((x - per_channel(layer.mean, x)) / std, 1 / std)


def BatchNorm2d(layer, x, training):
    state = {key: per_channel(value, x) for key, value in state_of(layer).items()}
    axes, from_batch = (0, *range(2, x.ndim)), training and not layer.frozen

    def mean(values):
        return values.mean(axis=axes, keepdims=True)

    centred = x - (mean(x) if from_batch else state["running_mean"])
    std = np.sqrt((mean(centred**2) if from_batch else state["running_var"]) + layer.eps)
    xhat, gamma = centred / std, state.get("weight", 1)

    def backward(dy):
        through = dy - mean(dy) - xhat * mean(dy * xhat) if from_batch else dy
        grads = {"weight": (dy * xhat).sum(axis=axes), "bias": dy.sum(axis=axes)}
        return through * gamma / std, grads if layer.affine else {}

    return xhat * gamma + state.get("bias", 0), backward


BatchNorm1d = BatchNorm2d


def running_statistics(layer, x):
    """What a batch norm's statistics become after it trains on x."""
    state, x, axes = state_of(layer), x.astype(np.float64), (0, *range(2, x.ndim))
    count = state["num_batches_tracked"] + 1
    rate = 1 / count if layer.momentum is None else layer.momentum
    batch = {"running_mean": x.mean(axis=axes), "running_var": x.var(axis=axes, ddof=1)}
    moved = {key: (1 - rate) * state[key] + rate * value for key, value in batch.items()}
    return moved | {"num_batches_tracked": count}


def sliding_windows(layer, axis, size):
    """For each window: its places in the image, and how many lie in the image or its padding."""
    kernel, stride, padding = layer.kernel_size[axis], layer.stride[axis], layer.padding[axis]
    step, windows = layer.config().get("dilation", (1, 1))[axis], []
    for start in range(-padding, size + padding, stride):
        places = range(start, start + kernel * step, step)
        overhang = places[-1] - (size + padding - 1)
        if overhang <= 0 or (layer.ceil_mode and overhang < stride and start < size):
            inside = [place for place in places if 0 <= place < size]
            windows.append((inside, sum(place < size + padding for place in places)))
    if layer.ceil_mode and windows and -padding + (len(windows) - 1) * stride >= size:
        windows.pop()
    if not windows:
        raise ValueError("no output")
    return windows


def MaxPool2d(layer, x, training):
    rows, columns = (sliding_windows(layer, axis, x.shape[2 + axis]) for axis in range(2))
    y = np.full((*x.shape[:2], len(rows), len(columns)), -np.inf)
    winners = np.full(y.shape, -1)
    for (i, (down, _)), (j, (across, _)) in itertools.product(enumerate(rows), enumerate(columns)):
        if places := [row * x.shape[3] + column for row in down for column in across]:
            window = x.reshape(*x.shape[:2], -1)[..., places]
            y[..., i, j], winners[..., i, j] = window.max(-1), np.take(places, window.argmax(-1))

    def backward(dy):
        dx = np.zeros((*x.shape[:2], x[0, 0].size + 1))  # the last takes windows of padding alone
        sample, channel, *_ = np.indices(y.shape, sparse=True)
        np.add.at(dx, (sample, channel, winners), dy)
        return dx[..., :-1].reshape(x.shape), {}

    return y, backward


def weighted_windows(x, rows, columns, scale=1.0):
    """Sums over windows of (places, divisor), as a matrix on each side of the image."""
    down, across = (
        np.array([np.isin(range(size), places) / divisor for places, divisor in windows])
        for windows, size in ((rows, x.shape[2]), (columns, x.shape[3]))
    )
    return scale * down @ x @ across.T, lambda dy: (scale * down.T @ dy @ across, {})


def AvgPool2d(layer, x, training):
    def windows(axis):
        for places, with_padding in sliding_windows(layer, axis, x.shape[2 + axis]):
            count = with_padding if layer.count_include_pad else len(places)
            yield places, 1 if layer.divisor_override else count

    return weighted_windows(x, windows(0), windows(1), 1 / (layer.divisor_override or 1))


def AdaptiveAvgPool2d(layer, x, training):
    def windows(size, count):
        for i in range(count := count or size):
            places = range(math.floor(i * size / count), math.ceil((i + 1) * size / count))
            yield places, len(places)

    return weighted_windows(x, *map(windows, x.shape[2:], layer.output_size))


def prefixed(prefix, grads):
    return {f"{prefix}.{key}": value for key, value in grads.items()}


def Sequential(layer, x, training):
    backwards = []
    for child in layer:
        x, child_backward = run(child, x, training)
        backwards.append(child_backward)

    def backward(dy):
        grads = {}
        for index in reversed(range(len(layer))):
            dy, own = backwards[index](dy)
            grads |= prefixed(index, own)
        return dy, grads

    return x, backward


def Residual(layer, x, training):
    a, body = run(layer.body, x, training)
    b, shortcut = pointwise(x, 1) if layer.shortcut is None else run(layer.shortcut, x, training)

    def backward(dy):
        (da, body_grads), (db, shortcut_grads) = body(dy), shortcut(dy)
        return da + db, prefixed("body", body_grads) | prefixed("shortcut", shortcut_grads)

    return a + b, backward


# Losses: (loss, output, target) -> (its value, its gradient)


def evaluate(loss, output, target):
    return globals()[type(loss).__name__](loss, np.asarray(output, np.float64), target)


def CrossEntropyLoss(loss, logits, labels):
    classes, counted = logits.shape[1], labels != loss.ignore_index
    weight = np.broadcast_to(loss.weight or 1.0, classes)
    one_hot = (labels[:, None] == np.arange(classes)) & counted[:, None]
    smooth = (1 - loss.label_smoothing) * one_hot + loss.label_smoothing / classes
    target, log_p = smooth * weight * counted[:, None], log_softmax(logits)
    total = (one_hot * weight).sum() if loss.reduction == "mean" else 1
    gradient = target.sum(axis=1, keepdims=True) * np.exp(log_p) - target
    return -(target * log_p).sum() / total, gradient / total


def reduced(loss, values, slopes):
    scale = np.asarray(loss.weight or 1.0) / (values.size if loss.reduction == "mean" else 1)
    return (values * scale).sum(), slopes * scale


def MSELoss(loss, y, t):
    return reduced(loss, (y - t) ** 2, 2 * (y - t))


def BCELoss(loss, y, t):
    return reduced(loss, -t * np.log(y) - (1 - t) * np.log(1 - y), (1 - t) / (1 - y) - t / y)


def BCEWithLogitsLoss(loss, y, t):
    yes, no = np.asarray(loss.pos_weight or 1.0) * t, 1 - t
    values = yes * np.logaddexp(0, -y) + no * np.logaddexp(0, y)
    return reduced(loss, values, no * sigmoid(y) - yes * sigmoid(-y))


# Optimisers: (optimizer, weight, gradient, its memory, step from 1) -> the new weight


def update(optimizer, weights, gradients, memories, step):
    norm = math.sqrt(sum((g.astype(np.float64) ** 2).sum() for g in gradients.values()))
    scale = 1 if optimizer.clip_norm is None else min(1, optimizer.clip_norm / (norm + 1e-6))
    rule = globals()[type(optimizer).__name__]
    return {
        key: rule(optimizer, w, scale * gradients[key].astype(np.float64), memories[key], step)
        for key, w in weights.items()
    }


def SGD(o, w, g, memory, step):
    g = g + o.weight_decay * w
    if o.momentum:
        memory["v"] = g if step == 1 else o.momentum * memory["v"] + (1 - o.dampening) * g
        g = g + o.momentum * memory["v"] if o.nesterov else memory["v"]
    return w - o.lr * g


def adam_direction(o, g, memory, step):
    first, second = o.betas
    memory["m"] = first * memory.get("m", 0) + (1 - first) * g
    memory["v"] = second * memory.get("v", 0) + (1 - second) * g * g
    return memory["m"] / (1 - first**step) / (np.sqrt(memory["v"] / (1 - second**step)) + o.eps)


def Adam(o, w, g, memory, step):
    return w - o.lr * adam_direction(o, g + o.weight_decay * w, memory, step)


def AdamW(o, w, g, memory, step):
    return w * (1 - o.lr * o.weight_decay) - o.lr * adam_direction(o, g, memory, step)
