"""ONNX in: weights in other files, damage, and small files that ask for too much."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import spliced
from support.interop import SHAPE, assert_close, batch, layers
from support.onnx_files import assert_as_onnx_runtime, onnx, without_metadata, write

import cnn


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "net.onnx"


def test_another_programs_metadata_is_passed_over(path):
    proto = onnx.load(write(path, "y = Relu(x)"))
    onnx.helper.set_model_props(proto, {"classes": "cat, dog"})
    onnx.save(proto, path)
    assert cnn.load(path).classes is None


@pytest.fixture
def split(tmp_path):
    """A file, and the file of its weights."""
    (folder := tmp_path / "model").mkdir()
    weights = {"w": batch(4, (2, 3, 3)), "b": batch(4, ())}
    path, data = write(folder / "net.onnx", "y = Conv(x, w, b)", **weights), folder / "net.data"
    options = {"save_as_external_data": True, "location": data.name, "size_threshold": 0}
    onnx.save(onnx.load(path), path, **options)
    return path, data


def test_external_data_is_read_from_beside_the_file(split):
    path, data = split
    assert_as_onnx_runtime(cnn.load(path), path)
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"net\.onnx is damaged.*net\.data' is cut short"):
        cnn.load(path)
    data.unlink()
    with pytest.raises(ValueError, match=r"net\.data' is missing"):
        cnn.load(path)


@pytest.mark.parametrize("linked", [(0, 1), (1,)])
def test_external_data_is_read_through_the_links_of_a_download_cache(split, tmp_path, linked):
    expected = cnn.load(split[0]).state_dict()
    (tmp_path / "blobs").mkdir()
    for index in linked:
        split[index].rename(tmp_path / "blobs" / str(index))
        split[index].symlink_to(f"../blobs/{index}")
    np.testing.assert_equal(cnn.load(split[0]).state_dict(), expected)


def test_a_link_to_the_model_alone_finds_the_data_beside_the_model(split, tmp_path):
    (link := tmp_path / "latest.onnx").symlink_to(split[0])
    assert_as_onnx_runtime(cnn.load(link), split[0])


def test_other_files_are_not_read_as_weights(split, tmp_path):
    path, data = split
    (notes := tmp_path / "notes.txt").write_text("private " * 1000)
    data.unlink()
    data.symlink_to(notes)
    with pytest.raises(ValueError, match="holds more than its weights"):
        cnn.load(path)
    for location in "../notes.txt", str(notes):
        proto = onnx.load(path, load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location
        (other := path.with_name("other.onnx")).write_bytes(proto.SerializeToString())
        with pytest.raises(ValueError, match="must lie beside it"):
            cnn.load(other)


@pytest.mark.parametrize(
    "content", [b"", b"<!doctype html>", b"version https://git-lfs", b"PK\3\4"]
)
def test_another_kind_of_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"net\.onnx is damaged, incomplete or not an ONNX file"):
        cnn.load(path)


def test_a_missing_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        cnn.load(tmp_path / "net.onnx")


@pytest.fixture(scope="module", params=[str, without_metadata])
def exported(path, request):
    cnn.onnx.export(cnn.Sequential(*layers(cnn, cnn.Residual), input_shape=SHAPE, seed=0), path)
    with open(request.param(path), "rb") as file:
        return file.read()


@settings(max_examples=2 * settings().max_examples)
@given(data=st.data())
def test_a_damaged_file_loads_or_gets_one_line(exported, path, data):
    if data.draw(st.integers(0, 4)):  # most changes of length break the whole file
        damaged = bytearray(exported)
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    else:
        damaged = data.draw(spliced(exported, st.binary(max_size=3)))
    path.write_bytes(damaged)
    try:
        model = cnn.load(path)
    except ValueError as error:
        assert str(error).startswith(str(path))
        assert "\n" not in str(error)
    else:
        assert len(model(batch(2, model.input_shape))) == 2


def repeated(nodes, count):
    """`nodes` again and again, with `{a}` for the result of the last time and `{b}` for theirs."""
    return " ".join(nodes.format(a=f"t{i}", b=f"t{i + 1}") for i in range(count))


@pytest.mark.parametrize(
    "body",
    [
        "t0 = Identity(x) " + repeated("c{b} = ConstantOfShape(vast) {b} = Add({a}, c{b})", 10),
        "t0 = ConstantOfShape(vast) " + repeated("{b} = Add({a}, {a})", 10),
        "t0 = Expand(one, vast) " + repeated("{b} = Cast<to=11>({a})", 10),
        "t0 = Tile(one, vast) " + repeated("{b} = Identity({a})", 10),
        "t0 = Range(zero, many, step) " + repeated("{b} = Identity({a})", 10),
        "a = Expand(one, long) t = Transpose(a) t0 = Mul(a, t) " + repeated("{b} = Neg({a})", 10),
        "w = Expand(one, wide) t0 = Identity(x) " + repeated("{b} = MatMul({a}, w)", 10),
        "w = Expand(one, narrow) t = Unsqueeze(x, axes) t0 = Mul(t, w) "
        + repeated("{b} = Neg({a})", 10),
    ],
    ids=lambda body: body[:30],
)
def test_a_small_file_cannot_ask_for_vast_constants(path, body):
    numbers = {"vast": [2**13, 2**13], "long": [2**14, 1], "wide": [2**12, 2**12], "one": [[1.0]]}
    numbers |= {"narrow": [1, 1, 2**11, 2**12], "axes": [1, 2]}
    write(path, f"{body} y = Add(x, t10)", "N, 4096", **numbers, zero=0, many=2**28, step=1)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="constants that are far larger than the file"):
            cnn.load(path)
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


def test_unused_vast_constants_cost_nothing(path):
    write(path, repeated("{b} = ConstantOfShape(vast)", 10) + " y = Relu(x)", vast=[2**30, 2**10])
    assert repr(cnn.load(path)) == "Sequential(ReLU())"


def test_the_formula_of_a_size_cannot_double_for_ever(path):
    body = "t0 = Shape<start=3>(x) " + repeated("{b} = Add({a}, {a})", 50)
    with pytest.raises(ValueError, match="2000 terms at most"):
        cnn.load(write(path, body + " y = Slice(x, t0, t50, axis)", axis=[3]))


def test_skips_may_nest_to_any_depth(path):
    depth = 400
    body = "t0 = Identity(x) " + repeated("{b} = Tanh({a})", depth) + f" u{depth} = Neg(t{depth}) "
    body += " ".join(f"u{i} = Add(t{i}, u{i + 1})" for i in reversed(range(depth)))
    model = cnn.load(write(path, body + " y = Identity(u0)", "N, 3"))
    model.save(saved := path.with_suffix(".safetensors"))
    x = batch(2, (3,))
    *steps, last = itertools.accumulate(range(depth), lambda t, _: np.tanh(t), initial=x)
    assert_close(cnn.load(saved)(x), sum(steps) - last)


def test_deeply_nested_graphs_and_metadata_get_one_line(path):
    proto = onnx.load(write(path, "y = Relu(x)"))
    onnx.helper.set_model_props(proto, {"cnn": "[" * 100_000, "classes": "null"})
    onnx.save(proto, path)
    with pytest.raises(ValueError, match="its metadata is damaged"):
        cnn.load(path)

    def field(number, content):
        size = len(content)
        return (
            bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + content
        )

    graph = b""
    for _ in range(5000):
        graph = field(1, field(5, field(6, graph)))  # a node's attribute's graph
    path.write_bytes(field(7, graph))
    with pytest.raises(ValueError, match="damaged"):
        cnn.load(path)
