import numpy as np
import pytest
from support.training import assert_same_weights, command, digits, small_model

import cnn


def fit(model, images, labels, **options):
    trainer = cnn.Trainer(model, cnn.SGD(lr=0.01))
    return trainer.fit(images, labels, progress=False, **options)


def test_a_short_run_on_easy_colours_validates_as_well_as_it_trains(tmp_path, capsys):
    labels = np.arange(300) % 3
    images = np.random.default_rng(0).integers(90, 130, (300, 16, 16, 3), np.uint8)
    images[np.arange(300), :, :, labels] += 20
    np.savez(tmp_path / "colours.npz", x_train=images, y_train=labels)
    command("train", "--data", tmp_path / "colours.npz", "--epochs", 2, "--out", tmp_path / "run")
    assert "Validation accuracy: 100" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("momentum", "count", "batch_size"), [(0.1, 130, 64), (None, 130, 64), (0.001, 800, 4)]
)
def test_lagging_statistics_are_measured_for_the_last_weights(momentum, count, batch_size):
    norm = cnn.BatchNorm2d(4, momentum=momentum)
    model, (images, labels) = small_model(cnn.Residual(norm)), digits(count)
    fit(model, images, labels, epochs=2, batch_size=batch_size)
    inputs = model[0](images)
    np.testing.assert_allclose(norm.running_mean, inputs.mean(axis=(0, 2, 3)), atol=1e-5)
    np.testing.assert_allclose(norm.running_var, inputs.var(axis=(0, 2, 3)), rtol=0.03)
    assert (norm.momentum, norm.num_batches_tracked) == (momentum, 2 * -(-count // batch_size))


def test_statistics_that_the_user_has_fixed_stay():
    frozen, still = cnn.BatchNorm2d(4), cnn.BatchNorm2d(4, momentum=0)
    frozen.frozen = True
    fit(small_model(frozen, still, cnn.BatchNorm2d(4)), *digits(64))
    for norm in (frozen, still):
        assert (norm.running_mean == 0).all() and (norm.running_var == 1).all()


def test_a_long_epoch_keeps_the_running_statistics():
    model, twin = (small_model(cnn.BatchNorm2d(4)) for _ in range(2))
    images, labels = (part.repeat(300, axis=0) for part in digits(1))
    fit(model, images, labels, batch_size=2)
    trainer = cnn.Trainer(twin, cnn.SGD(lr=0.01))
    for _ in range(150):
        trainer.step(images[:2], labels[:2])
    assert_same_weights(model, twin)
