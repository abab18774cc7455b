import itertools
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import cnn
from cnn.plan.memory import Need, place
from cnn.plan.slots import Slots
from cnn.run.sessions import Training

LIVES = st.tuples(
    st.integers(0, 6), st.integers(0, 3), st.sampled_from([1, 2, 5, 1023, 1025, 1040])
)


@given(st.lists(LIVES, max_size=20))
def test_tensors_that_are_alive_together_never_overlap(lives):
    tensor = SimpleNamespace(bind=lambda *_: None)
    needs = [Need(tensor, 1, False, birth, birth + age, 64 * size) for birth, age, size in lives]
    total = place(needs, 1)
    assert all(need.offset + need.size <= total for need in needs)
    for a, b in itertools.combinations(needs, 2):
        if a.birth <= b.death and b.birth <= a.death:
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


@given(st.lists(LIVES, max_size=20))
def test_a_tensor_takes_the_lowest_slot_that_is_free_for_its_life(lives):
    slots, tenants = Slots(9), []
    for birth, age, _ in lives:
        taken = {slot for slot, start, end in tenants if start <= birth + age and birth <= end}
        slot = slots.take(birth, birth + age)
        assert slot == min(set(range(len(lives))) - taken)
        tenants.append((slot, birth, birth + age))


def test_tensors_that_share_memory_share_their_middle():
    tensor = SimpleNamespace(bind=lambda *_: None)
    sizes = 1024, 4096, 256, 2048
    needs = [Need(tensor, 1, False, i, i + 1, size) for i, size in enumerate(sizes)]
    assert place(needs, 1) == 4096 + 1024
    assert [need.offset + need.size // 2 for need in needs] == [4608, 2048, 4608, 2048]


def test_a_training_plan_grows_no_faster_than_the_batch():
    layers = cnn.Conv2d(1, 8, 3), cnn.BatchNorm2d(8), cnn.ReLU(), cnn.Conv2d(8, 8, 3)
    small, large = (
        Training(cnn.Sequential(*layers).graph((1, 16, 16), training=True), n).bytes
        for n in (32, 320)
    )
    assert small < large <= 10 * small


def test_the_suite_poisons_the_memory_that_plans_use():
    assert np.isnan(cnn.plan.memory.new_arena(64).view(np.float32)).all()
