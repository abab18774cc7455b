"""Whatever takes a Sequential takes a Module, with its branches and shared weights."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import porting, reference
from support.checks import assert_close, assert_same_bits, small_batch
from support.training import finish, start

import cnn

TEXT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.twice = nn.Conv2d(1, 5, 3, padding=1), nn.Conv2d(5, 5, 1)
        self.inner, self.unused = nn.Identity(), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.ones(10, 1, 1))
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = torch.cat([x, self.twice(self.inner(self.twice(x).tanh()))], 1)
        return self.head((x * self.gain).mean((2, 3)))
"""
X, LABELS = small_batch(40)


@pytest.fixture
def net():
    model = porting.module(TEXT, seed=0)
    model.build(X.shape[1:])
    return model


def fit(model, **options):
    trainer = cnn.Trainer(model, cnn.Adam(lr=0.02))
    return trainer.fit(X, LABELS, epochs=4, batch_size=8, seed=0, progress=False, **options)


def test_a_stopped_run_resumes_to_the_same_bits(tmp_path):
    def interrupt(trainer, history):
        if history.epochs == 2:
            raise KeyboardInterrupt

    whole, stopped, resumed = models = [porting.module(TEXT, seed=0) for _ in range(3)]
    for model in models:
        model.inner = cnn.Sequential(cnn.BatchNorm2d(5), cnn.Dropout(0.3))
    history = fit(whole)
    with pytest.raises(KeyboardInterrupt):
        fit(stopped, out=tmp_path, callbacks=[interrupt])
    assert fit(resumed, out=tmp_path, resume=True).loss == history.loss
    assert_same_bits(resumed.state_dict(), whole.state_dict())
    saved = cnn.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(saved.predict_proba(X), whole.predict_proba(X))


RANKS = f"""
import numpy as np
from mpi4py import MPI
from support import porting
from support.checks import assert_all_close, small_batch
import cnn

alone, together = (porting.module({TEXT!r}, seed=0) for _ in range(2))
for model, communicator in (alone, None), (together, MPI.COMM_WORLD):
    cnn.Trainer(model, cnn.SGD(lr=0.1)).fit(
        *small_batch(40), epochs=2, batch_size=9, seed=0, communicator=communicator, progress=False
    )
assert_all_close(together.state_dict(), alone.state_dict(), floor=1)
print("agreed")
"""


def test_two_ranks_train_as_one_process_does():
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or pytest.skip("no mpiexec")
    code = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{RANKS}"
    ranks = start("-m", "mpi4py", "-c", code, launcher=[mpiexec, "-n", "2"])
    assert finish(ranks)[0].count("agreed") == 2


def test_the_profiler_names_its_layers(net):
    rows = cnn.profile(net, X, LABELS, seconds=0).rows
    names = {row.operation.partition(" (")[0] for row in rows}  # without the methods
    assert {"stem Conv2d", "twice Conv2d dweight", "head Linear dx"} <= names
    assert sum(row.flops for row in cnn.profile(net, X, seconds=0).rows) == 40 * net.flops(
        (1, 8, 8)
    )


def test_it_can_be_prepared_for_cython(net):
    prepared = cnn.prepare(net)
    assert (prepared.input_shape, prepared.output_size) == ((1, 8, 8), 3)


def test_its_export_gives_the_same_answers(net, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    cnn.onnx.export(net, path := tmp_path / "net.onnx")
    session, (expected, _) = runtime.InferenceSession(path), reference.run(net, X)
    assert_close(session.run(None, {session.get_inputs()[0].name: X})[0], expected)
    assert_close(cnn.load(path)(X), expected)


def test_scikit_learn_clones_and_fits_it(net):
    clone = pytest.importorskip("sklearn.base").clone
    before = net.state_dict()
    classifier = cnn.sklearn.CNNClassifier(layers=[net], epochs=20, random_state=0)
    history = clone(classifier).fit(X, LABELS).history_
    assert history.loss[-1] < history.loss[0]
    assert_same_bits(net.state_dict(), before)


class Swish(cnn.Layer):
    def compute(self, x, beta):
        return x / (1 + np.exp(-beta * x))

    def gradient(self, x, dy, beta):
        gate = 1 / (1 + np.exp(-beta * x))
        through = dy * x * gate * (1 - gate)
        return dy * gate + through * beta, {"beta": (through * x).sum().reshape(1)}


def test_a_numpy_layer_inside_it_is_checked_trained_and_saved(net, tmp_path):
    swish = Swish(beta=[1.0])
    net.inner = cnn.Sequential(swish, swish)
    assert {"x", "gain", "twice.weight", "inner.0.beta"} <= cnn.check_gradients(net, X[:3]).keys()
    fit(net)
    assert swish.beta != 1
    net.save(path := tmp_path / "net.safetensors")
    np.testing.assert_array_equal(cnn.load(path, layers=[Swish])(X), net(X))
