"""Whatever a file holds, it loads or gets a one-line error that names it."""

import gzip
import io
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.datafiles import idx_bytes, read_picture, samples

from cnn.data import load_dataset
from cnn.data.pictures import Picture

X, Y = samples(4, (3, 3))
EXAMPLES = int(os.environ.get("CNN_FUZZ_EXAMPLES", 60))
fuzz = settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
TOKENS = [*(bytes([byte]) for byte in b",;\t\"\n\r -.019e#()'\0\xff"), b"nan", b"1e99", b"label"]
edits = st.lists(
    st.tuples(
        st.integers(0, 999), st.integers(0, 4), st.sampled_from(TOKENS) | st.binary(max_size=4)
    ),
    min_size=1,
    max_size=4,
)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def mutate(content, changes):
    """Overwrite, insert or delete a few bytes, each at a place given in thousandths."""
    content = bytearray(content)
    for place, removed, added in changes:
        start = place * len(content) // 1000
        content[start : start + (len(added) if removed > 2 else removed)] = added
    return bytes(content)


TABLE = saved(np.savetxt, np.column_stack([Y, X.reshape(4, -1)]), "%d", ",")
FILES = {
    "x.idx": idx_bytes(X),
    "floats/x.idx": idx_bytes(X / 255),
    "x.idx.gz": gzip.compress(idx_bytes(X), mtime=0),
    "x.npy": saved(np.save, X),
    "plain.npz": saved(np.savez, x=X, y=Y),
    "packed.npz": saved(np.savez_compressed, x=X, y=Y),
    "bare.csv": TABLE,
    "named.csv": b"label," + b",".join(b"p%d" % index for index in range(9)) + b"\n" + TABLE,
}


@pytest.mark.parametrize("name", FILES)
@fuzz
@given(changes=edits)
def test_a_damaged_data_file(tmp_path, name, changes):
    (tmp_path / "y.idx").write_bytes(idx_bytes(Y))
    np.save(tmp_path / "y.npy", Y)
    path = tmp_path / os.path.basename(name)
    path.write_bytes(mutate(FILES[name], changes))
    try:
        data = load_dataset(path)
    except ValueError as error:
        assert path.name in str(error) and "\n" not in str(error)
    else:
        assert data.train.images.ndim == 4 and np.isfinite(data.train.images).all()
        assert len(data.train.images) == len(data.train.labels)
        assert data.train.labels.max() < len(data.classes)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF"])
@fuzz
@given(changes=edits)
def test_a_damaged_image(format, changes):
    content = saved(Image.fromarray(samples(1, (12, 9))[0][0]).save, format)
    try:
        pixels = read_picture(mutate(content, changes), Picture())
    except ValueError as error:
        assert str(error).startswith("input 0: ")
    else:
        assert pixels is None or pixels.shape == (1, 28, 28)


@fuzz
@given(shape=st.tuples(st.integers(1, 60), st.integers(1, 60)), seed=st.integers(0, 999))
def test_any_marks_on_a_page_of_any_size(shape, seed):
    rng = np.random.default_rng(seed)
    page = np.where(rng.random(shape) < rng.random() ** 3, *rng.integers(0, 256, 2, np.uint8))
    pixels = read_picture(Image.fromarray(page), Picture())
    assert pixels is None or (pixels.shape == (1, 28, 28) and pixels.any())
