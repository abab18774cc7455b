import itertools
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import cnn
from cnn.plan.memory import Need, place
from cnn.run.sessions import Training

LIVES = st.tuples(st.integers(0, 6), st.integers(0, 3), st.integers(1, 5))


@given(st.lists(LIVES, max_size=20))
def test_tensors_that_are_alive_together_never_overlap(lives):
    tensor = SimpleNamespace(bind=lambda *_: None)
    needs = [Need(tensor, 1, False, birth, birth + age, 64 * size) for birth, age, size in lives]
    total = place(needs, 1)
    assert all(need.offset + need.size <= total for need in needs)
    for a, b in itertools.combinations(needs, 2):
        if a.birth <= b.death and b.birth <= a.death:
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
    for need in needs:  # none could lie lower: each rests on the floor or on a rival
        rivals = [one for one in needs if one.birth <= need.death and need.birth <= one.death]
        assert need.offset in {0, *(one.offset + one.size for one in rivals)}


def test_a_training_plan_grows_no_faster_than_the_batch():
    layers = cnn.Conv2d(1, 8, 3), cnn.BatchNorm2d(8), cnn.ReLU(), cnn.Conv2d(8, 8, 3)
    small, large = (
        Training(cnn.Sequential(*layers).graph((1, 16, 16), training=True), n).bytes
        for n in (32, 320)
    )
    assert small < large <= 10 * small


def test_the_suite_poisons_the_memory_that_plans_use():
    assert np.isnan(cnn.plan.memory.new_arena(64).view(np.float32)).all()
