"""Data from anywhere: lazy arrays, data sets, loaders and iterables."""

import tracemalloc

import numpy as np
import pytest
from support.training import assert_same_weights, digits, discs, fitted, pixel_model, small_model

import cnn
from cnn.data import rows
from cnn.training import iterables
from cnn.training.batches import Batches
from cnn.training.checkpoint import Checkpoint
from cnn.training.problem import Problem
from cnn.training.recipe import Recipe

X, Y = digits(120)
BATCHES = [(X[start : start + 16], Y[start : start + 16]) for start in range(0, 120, 16)]
OPTIONS = {"epochs": 2, "batch_size": 16, "lr": 0.003, "schedule": cnn.Cosine()}


class Pairs:
    def __init__(self, images=X, labels=Y):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


def same_as_arrays(*data, **options):
    options |= {"validation": 0.2, "augment": [cnn.Shift(1)]} | OPTIONS
    ours, theirs = fitted(small_model(), X, Y, **options), fitted(small_model(), *data, **options)
    assert_same_weights(ours.model, theirs.model)
    assert ours.history.validation == theirs.history.validation
    assert theirs.evaluate(*data) == ours.evaluate(X, Y)


@pytest.mark.parametrize("data", [Pairs(), list(zip(X, Y, strict=True)), Pairs(X[:, 0])])
def test_a_data_set_trains_as_its_arrays_do(data):
    same_as_arrays(data)


def test_h5py_arrays_train_as_arrays_do_and_are_never_read_whole(tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"], file["y"] = X, Y
        same_as_arrays(file["x"], file["y"], balance=True)
        images, masks = discs(3000)
        file["images"], file["masks"] = images / np.float32(255), masks.astype(np.int64)
        monkeypatch.setattr(rows, "BLOCK_BYTES", 1 << 16)
        tracemalloc.start()
        fitted(pixel_model(2), file["images"], file["masks"], epochs=1, validation=0.1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < file["masks"].nbytes * 0.9


@pytest.mark.parametrize(
    "make",
    [
        lambda: BATCHES,
        lambda: iter(BATCHES),
        lambda: lambda: iter(BATCHES),
        lambda: zip(X, Y, strict=True),
    ],
)
def test_an_iterable_trains_as_the_loop_written_by_hand(make):
    trainer = fitted(small_model(), make(), epochs=2, batch_size=16, validation=BATCHES[:2])
    twin = cnn.Trainer(small_model(), cnn.Adam(lr=trainer.optimizer.lr))
    losses = [twin.step(x, y) * len(y) for x, y in BATCHES * 2]
    assert trainer.history.loss[1] == pytest.approx(sum(losses[8:]) / 120)
    assert trainer.history.validation_accuracy[1] == twin.evaluate(X[:32], Y[:32]).accuracy


def test_a_share_of_an_iterable_is_never_trained_on():
    seen, judged = set(), []

    def watch(images, rng):
        seen.update(image.tobytes() for image in images)
        return images

    def count(true, predicted):
        judged.append(len(true))
        return 0

    fitted(small_model(), BATCHES, validation=0.25, augment=[watch], metrics=[count], epochs=2)
    assert 25 <= judged[0] <= 35 and len(seen) == 120 - judged[0]


def test_data_loaders():
    torch = pytest.importorskip("torch")
    tensors = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    same_as_arrays(tensors)
    loader = torch.utils.data.DataLoader(tensors, batch_size=16, shuffle=True)
    for validation in (0.2, loader):
        trainer = fitted(small_model(), loader, validation=validation, epochs=6, lr=0.01)
        assert trainer.evaluate(loader).accuracy == trainer.evaluate(X, Y).accuracy > 0.6
    sampler = torch.utils.data.SubsetRandomSampler(range(100))
    with pytest.raises(ValueError, match="validation=loader"):
        fitted(
            small_model(), torch.utils.data.DataLoader(tensors, 16, sampler=sampler), validation=0.2
        )


@pytest.mark.parametrize("data", [Pairs(), BATCHES])
def test_they_resume_to_the_same_bits(data, tmp_path):
    def interrupt(trainer, history):
        if history.epochs == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fitted(small_model(), data, out=tmp_path, callbacks=[interrupt], **OPTIONS)
    resumed = fitted(small_model(), data, out=tmp_path, resume=True, **OPTIONS)
    assert_same_weights(resumed.model, fitted(small_model(), data, **OPTIONS).model)
    with pytest.raises(ValueError, match=r"other settings \(data"):
        fitted(small_model(), Pairs(X[1:], Y[1:]), out=tmp_path, resume=True, **OPTIONS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "no labels"),
        ("photos", "load_dataset"),
        ([], "empty"),
        ([X[0]], r"\(image, label\) pair"),
        ([{"a": X[0], "b": 1}], "not the keys a, b"),
        ([(X[0], 1), (X[0, :, :9], 2)], "differ in shape"),
        (iter(lambda: BATCHES[0], None), "never ends"),
    ],
)
def test_what_is_no_data_set_is_refused(data, message, monkeypatch):
    monkeypatch.setattr(iterables, "MAX_REPLAYED_BYTES", 100_000)
    with pytest.raises((TypeError, ValueError), match=message):
        fitted(small_model(), data)


@pytest.mark.parametrize("change", ["shuffled", "cut short"])
def test_a_mapped_file_that_changes_ends_the_run_with_a_whole_checkpoint(change, tmp_path):
    np.save(tmp_path / "x.npy", X)

    def save_again(trainer, history):
        np.save(tmp_path / "x.npy", X[::-1] if change == "shuffled" else X[:1])

    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    with pytest.raises(ValueError, match=r"x\.npy changed"):
        fitted(small_model(), mapped, Y, callbacks=[save_again], out=tmp_path / "run")
    assert Checkpoint.read(str(tmp_path / "run/last.safetensors")).history.epochs == 1


class Siamese(cnn.Module):
    def __init__(self):
        super().__init__(seed=0)
        self.tower = cnn.Sequential(cnn.Linear(None, 4), cnn.BatchNorm1d(4))
        self.head = cnn.Linear(4, 2)

    def forward(self, a, b):
        return self.head(self.tower(a) - self.tower(b))


def test_several_inputs_are_tuples(tmp_path):
    a, b = np.random.default_rng(0).standard_normal((2, 200, 3)).astype(np.float32)
    y = np.where(a[:, 0] > b[:, 0], "first", "second")
    trainer = fitted(Siamese(), (a, b), y, validation=0.2, out=tmp_path)
    assert np.mean(cnn.load(tmp_path).predict((a, b)) == y) == trainer.evaluate((a, b), y).accuracy
    assert trainer.evaluate((a, b), y).accuracy > 0.9
    other = fitted(Siamese(), list(zip(a, b, y, strict=True)), validation=0.2)
    assert_same_weights(other.model, trainer.model)


class TwoHeads(cnn.Module):
    def __init__(self, always):
        super().__init__(seed=0)
        self.main, self.other, self.always = cnn.Linear(3, 3), cnn.Linear(3, 3), always

    def forward(self, x):
        return (self.main(x), self.other(x)) if self.always or self.training else self.main(x)


def test_several_outputs():
    class Both(cnn.Loss):
        takes_labels = True

        def compute(self, outputs, labels):
            values, gradients = zip(
                *(cnn.CrossEntropyLoss()(y, labels) for y in outputs), strict=True
            )
            return sum(values), gradients

    x = np.random.default_rng(0).standard_normal((100, 3)).astype(np.float32)
    y = x.argmax(axis=1)
    assert fitted(TwoHeads(always=False), x, y).evaluate(x, y).accuracy > 0.9
    with pytest.raises(ValueError, match="2 outputs"):
        fitted(TwoHeads(always=True), x, y)
    trainer = fitted(TwoHeads(always=True), x, y, loss=Both(), validation=(x, y), monitor="loss")
    assert min(trainer.history.validation_loss) == pytest.approx(
        Both().compute(trainer.model(x), y)[0]
    )
    assert np.mean(trainer.model.predict(x) == y) > 0.9


def test_items_may_be_dictionaries():
    same_as_arrays([{"label": y, "id": 5, "image": x} for x, y in zip(X, Y, strict=True)])


def test_flat_rows_are_images_to_a_network_that_takes_only_those():
    model = cnn.Sequential(cnn.Conv2d(None, 2, 3), cnn.Flatten(), cnn.Linear(None, 10))
    assert fitted(model, X.reshape(len(X), -1), Y).model.input_shape == X.shape[1:]


def test_file_names_in_place_of_images_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="load_dataset"):
        fitted(small_model(), ["a.png", "b.png"], [0, 1])


class Overlay(cnn.Module):
    def forward(self, table, colour, grey):
        return cnn.cat([colour, grey], 1)


@pytest.mark.parametrize(
    "changes", [[cnn.Shift(4)], [cnn.Crop()], [cnn.Noise(0), cnn.Flip()], [cnn.Turn()]], ids=str
)
def test_all_the_images_of_a_sample_and_its_target_move_alike(changes):
    grey = np.random.default_rng(0).random((40, 1, 64, 64), np.float32)
    inputs = np.zeros((40, 2), np.float32), grey.repeat(3, 1), grey
    problem = Problem(Overlay(), cnn.MSELoss(), inputs, grey.repeat(4, 1))
    recipe = Recipe(1, 40, cnn.Constant(), changes, None, None, 0, False, None)
    chunk = next(Batches(problem.training, recipe, 1).chunks(0))
    _, colour, moved = chunk.inputs
    assert not np.isin(moved[:, 0, 0, 0], grey[:, 0, 0, 0]).all()
    np.testing.assert_allclose(np.concatenate([colour, moved], 1), chunk.targets, atol=1e-6)
