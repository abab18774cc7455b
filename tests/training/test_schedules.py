import numpy as np
import pytest

import cnn


@pytest.mark.parametrize(
    ("schedule", "times", "rates"),
    [
        (cnn.Constant(), [0.1, 9.9], [0.8, 0.8]),
        (cnn.Step(), [0.1, 1.99, 2.01, 4.5], [0.8, 0.8, 0.4, 0.2]),
        (cnn.Step(3, 0.1), [2.9, 3.1], [0.8, 0.08]),
        (cnn.Cosine(final_lr=0.2), [0, 10 / 3, 5, 10], [0.8, 0.65, 0.5, 0.2]),
        (cnn.OneCycle(rise=0.2), [0, 1, 2, 6, 10], [0, 0.4, 0.8, 0.4, 0]),
        (cnn.OneCycle(rise=0), [0.01, 5], [0.7992, 0.4]),
    ],
)
def test_rates(schedule, times, rates):
    np.testing.assert_allclose(schedule(0.8, np.array(times), 10), rates, atol=1e-12)


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (cnn.Step, "step_size", 0),
        (cnn.Step, "gamma", -1),
        (cnn.Cosine, "final_lr", float("nan")),
        (cnn.Cosine, "final_lr", "small"),
        (cnn.OneCycle, "rise", 1),
    ],
)
def test_bad_arguments_are_named(cls, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        cls(**{name: value})
