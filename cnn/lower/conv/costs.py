"""The cost model. A method counts its work for one sample, by kind, and each kind has a price."""

import math
from collections import Counter
from collections.abc import Mapping

from cnn.lower.conv.passes import Cpu, Pass

Work = dict[str, float]

# In cycles of a core that starts one vector FMA in each. `python -m benchmarks.costs` fits them.
CYCLES: Work = {
    "tile FMA": 0.973,
    "tile pair product": 1.03,
    "FMA of a one-vector tile": 0.454,
    "FMA of a point": 0.15,
    "tile result": 2.67,
    "ragged result": 15.4,
    "pixel of a group": 20,
    "copied input": 3.32,
    "paired input": 8.15,
    "packed weight": 7.63,
    "weight from afar": 10,  # set by hand: a layer that is timed alone keeps them in cache
    "6×6 input point": 6.13,
    "6×6 output point": 4.7,
    "4×4 input point": 6.68,
    "4×4 output point": 3.77,
    "strip FMA": 1.18,
    "strip result": 2.03,
    "sample FMA": 0.914,
    "sample result": 3.28,
    "sample input point": 5.0,
    "sample output point": 2.5,
    "transposed vector": 7.03,
    "depthwise FMA": 1.33,
    "splat FMA": 1.2,
    "permuted FMA": 1.68,
    "FMA of a lone tap": 2.26,
    "depthwise result": 8.91,
    "located line": 45,
    "scattered sum": 3.77,
    "patch FMA": 1.34,
    "patch": 3.71,
    "unpooled vector": 4.0,
}
CACHED_BYTES = 2**20  # of one layer's weights; more come from the level-3 cache or main memory
LEVEL_3_BYTES = 2**23  # of a network's, which Winograd's transform makes up to four times as many


def cycles(work: Work) -> float:
    return sum(CYCLES[kind] * amount for kind, amount in work.items())


def _ceil(a: float, b: float) -> int:
    return math.ceil(a / b)


def _total(*parts: Mapping[str, float]) -> Work:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def _product(cpu: Cpu, rows: float, depth: float, columns: int, bfloat16: bool = False) -> Work:
    vectors, steps = _ceil(columns, cpu.lanes), rows * depth / (1 + bfloat16)
    return {
        "tile pair product" if bfloat16 else "tile FMA": steps * vectors,
        "FMA of a one-vector tile": steps * (vectors % (cpu.panel // cpu.lanes) == 1),
        "tile result": rows * vectors,
    }


def _weights(p: Pass, cpu: Cpu, vectors: float, stored: float = 0, reads: float = 1) -> Work:
    """A batch reads them and, in training, packs or sums them too. Fewer may be `stored`."""
    stored = stored or vectors
    if stored * cpu.lanes * 4 <= CACHED_BYTES:  # then only the other layers can push them out
        reads = cpu.network_bytes > LEVEL_3_BYTES
    far, count = reads * stored * (1 if p.training else cpu.far_price), p.source.count
    return {"packed weight": vectors * p.training / count, "weight from afar": far / count}


def _unpooling(p: Pass, cpu: Cpu) -> Work:
    needed = p.conv.pool is not None and p.direction != "y"
    return {"unpooled vector": needed * p.conv.y.size / cpu.lanes}


def direct(p: Pass, cpu: Cpu, bfloat16: bool = False) -> Work:
    conv, (source, target) = p.conv, p.sides
    inputs, outputs = source.channels // conv.groups, target.channels // conv.groups
    positions, pixels = conv.y.height * conv.y.width, target.height * target.width
    if p.direction == "dweight":
        used = math.prod(len(walk.taps) for walk in p.gradient_walks())
        product = _product(cpu, conv.groups * used * inputs, pixels, outputs, bfloat16)
        product["tile result"] *= _ceil(pixels * source.count, 200) / source.count
        paired = (source.size + target.size) / cpu.lanes
    else:
        walks = [(len(a.taps) * len(b.taps), a.count * b.count) for a, b in p.needed_walks()]
        used = sum(taps for taps, _ in walks)
        taps = sum(map(math.prod, walks)) / sum(count for _, count in walks)
        depth = taps * (inputs + inputs % 2 * bfloat16)
        product = _product(cpu, conv.groups * pixels, depth, outputs, bfloat16)
        product["ragged result"] = pixels * (conv.groups > 1 and outputs % cpu.lanes > 0)
        paired = source.height * source.width * _ceil(source.channels, cpu.lanes)
    product["pixel of a group"] = pixels * conv.groups * (conv.groups > 1)
    padded = any(axis.before for axis in conv.axes) or (p.direction == "dx" and conv.taps > 1)
    copies = {
        "copied input": padded * source.size / cpu.lanes,
        "paired input": bfloat16 * min(paired, 2 * conv.taps * positions * source.pitch),
    }
    packed = conv.groups * used * inputs * _ceil(outputs, cpu.lanes) / (1 + bfloat16)
    return _total(product, copies, _weights(p, cpu, packed), _unpooling(p, cpu))


def winograd(p: Pass, cpu: Cpu, patch: int, bfloat16: bool) -> Work:
    source, target = p.sides
    vectors, parts, packed, blocks = target.pitch / cpu.lanes, [], 0.0, 1.0
    sides = [patch if p.conv.only_axis in (None, axis) else 1 for axis in (0, 1)]
    area = math.prod(sides)
    for walks in p.walks():
        both = list(zip(walks, sides, strict=True))
        tiles = math.prod(len(walk.tile_starts(max(side - 2, 1))) for walk, side in both)
        pieces = math.prod(len(walk.pieces()) for walk in walks)
        points = math.prod(walk.points(side) for walk, side in both)
        depth = pieces * source.channels
        inputs = tiles * area * pieces * source.pitch / cpu.lanes
        outputs = tiles * area * vectors
        work = _product(cpu, points, source.channels, target.pitch, bfloat16)
        work["FMA of a point"] = points * source.channels * vectors / (1 + bfloat16)
        if p.direction == "dweight":
            work["paired input"] = bfloat16 * (inputs + outputs) / 2
            work["tile result"] = outputs * depth / 48
        work |= {f"{patch}×{patch} input point": inputs, f"{patch}×{patch} output point": outputs}
        parts.append(work)
        packed += area * depth * vectors / (1 + bfloat16)
        blocks = max(blocks, tiles * source.count / cpu.block_tiles)
    sums = (p.direction == "dweight") * p.conv.weight.size / cpu.lanes
    weights = _weights(p, cpu, packed, sums, blocks)
    return _total(*parts, weights, _unpooling(p, cpu))


def strips(p: Pass, cpu: Cpu) -> Work:
    source, target = p.sides
    covered = target.height * (target.width + target.width % 2)
    work = {"strip FMA": covered * p.conv.taps * source.channels, "strip result": covered}
    return _total(work, _unpooling(p, cpu))


def samples(p: Pass, cpu: Cpu, winograd: bool = False) -> Work:
    """A short slice of the batch leaves lanes idle."""
    (source, target), count, few = p.sides, p.source.count, cpu.panel // cpu.lanes
    slices = 1 << (max(count // cpu.lanes, 1).bit_length() - 1)
    each = slices * _ceil(count / slices, cpu.lanes) / count
    outputs = max(_ceil(target.channels, few // 2) * few // 2, few)
    reach = [axis.outputs + (p.direction == "dx") for axis in p.conv.axes]
    pixels = math.prod(size + size % 2 * (p.direction == "y") for size in reach)
    stored = [p.source, p.target]
    if p.training and p.conv.pool:  # its argmax goes beside dy
        stored.append(stored[p.direction != "dx"])
    moved = sum(x.height * x.width * max(x.channels, min(x.pitch, cpu.lanes // 2)) for x in stored)
    work = {
        "sample FMA": each * pixels * p.conv.taps * source.channels * outputs,
        "sample result": each * target.height * target.width * outputs,
        "transposed vector": each * moved,
    }
    if winograd:
        points = each * 16 * _ceil(target.height, 2) * _ceil(target.width, 2)
        work["sample FMA"] = points * source.channels * _ceil(target.channels, 4) * 4
        work["sample input point"] = points * source.channels
        work["sample output point"] = points * target.channels
    return work


def depthwise(p: Pass, cpu: Cpu) -> Work:
    """A strip is 7 or 8 long. Up to three of a row have their lines located."""
    conv, members = p.conv, p.conv.x.channels // p.conv.groups
    along, waste = conv.axes[conv.x.width > 1], max(7 / conv.y.width, 1) if conv.x.width > 1 else 1
    products = conv.y.size / cpu.lanes * conv.taps * members * waste
    kind = {1: "depthwise FMA", cpu.lanes: "splat FMA"}.get(members, "permuted FMA")
    in_lines = along.kernel - along.kernel % 3 if members > 1 else along.kernel * (along.kernel > 1)
    share = in_lines / along.kernel * (along.stride <= 2)
    strips = conv.y.height * conv.y.width / along.outputs * min(_ceil(along.outputs, 8), 3)
    return {
        kind: products * share,
        "FMA of a lone tap": products * (1 - share),
        "depthwise result": p.sides[1].size / cpu.lanes,
        "located line": strips * conv.taps * members * (1 - 2 / 3 * share),
    }


def scatter(p: Pass, cpu: Cpu) -> Work:
    (source, target), taps = p.sides, p.conv.taps
    pixels = source.height * source.width
    product = _product(cpu, max(pixels, 4), source.channels, taps * target.channels)
    sums = {
        "scattered sum": pixels * taps * target.pitch / cpu.lanes,
        "copied input": target.size / cpu.lanes,
    }
    packed = source.channels * _ceil(taps * target.channels, cpu.lanes)
    packed *= cpu.lanes // 4 if p.direction == "y" else 1  # those go a value at a time
    return _total(product, sums, _weights(p, cpu, packed), _unpooling(p, cpu))


def _patches(count: float, vectors: int) -> Work:
    """A patch's vectors are summed in rounds, of as many as patches.pyx holds in registers."""
    held = min((3, 5, 8, 9), key=lambda held: _ceil(vectors, held) * (held + 3))
    rounds = count * _ceil(vectors, held)
    return {"patch FMA": rounds * held, "patch": rounds}


def _patch_vectors(p: Pass, cpu: Cpu) -> int:
    (down, across), x = p.conv.axes, p.conv.x
    pitch = x.pitch >> (2 * x.channels <= x.pitch == cpu.lanes)
    return down.kernel * _ceil(across.kernel * pitch, cpu.lanes)


def patches(p: Pass, cpu: Cpu) -> Work:
    y, vectors = p.conv.y, _patch_vectors(p, cpu)
    work = _patches(y.height * y.width * y.channels, vectors)
    return _total(work, _weights(p, cpu, vectors * y.channels), _unpooling(p, cpu))


def argmax_vectors(p: Pass, cpu: Cpu) -> int:
    """How many are read for each maximum."""
    if p.direction == "dweight":
        return _patch_vectors(p, cpu)
    return math.prod(axis.kernel + 1 for axis in p.conv.axes) * p.target.pitch // cpu.lanes


def argmax(p: Pass, cpu: Cpu) -> Work:
    y, vectors = p.conv.y, argmax_vectors(p, cpu)
    windows = (y.height // 2) * (y.width // 2)
    sums = {"scattered sum": (p.direction == "dx") * windows * vectors}
    return _total(
        _patches(windows * y.channels, vectors), sums, _weights(p, cpu, vectors * y.channels)
    )


def grey_argmax(p: Pass, cpu: Cpu) -> Work:
    return {"permuted FMA": p.target.size / cpu.lanes * p.conv.taps}
