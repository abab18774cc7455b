import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cnn
from cnn.data import rows as module
from cnn.training.batches import Batches
from cnn.training.problem import Problem
from cnn.training.recipe import Recipe
from cnn.training.samples import Given, Samples, held_out
from cnn.training.sources import Arrays, fingerprint


def numbered(labels):
    source = Arrays((np.arange(len(labels), dtype=np.float32)[:, None],), labels, "images")
    return Samples.of(Given(source), np.asarray, np.asarray)


def epoch(count, size, least=1, seed=0, number=0, strata=None):
    recipe = Recipe(1, size, cnn.Constant(), (), None, None, seed)
    batches = Batches(numbered(np.arange(count)), recipe, least, strata)
    found = []
    for chunk in batches.chunks(number):
        np.testing.assert_array_equal(chunk.inputs[:, 0], chunk.targets)
        found += [chunk.targets[a:b].tolist() for a, b in itertools.pairwise(chunk.edges)]
    assert len(found) == batches.steps
    return found


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 600), st.integers(1, 70))
def test_every_sample_comes_once_in_full_batches(count, size):
    batches = epoch(count, size)
    assert sorted(itertools.chain(*batches)) == list(range(count))
    assert all(len(batch) == size for batch in batches[:-1])
    assert 1 <= len(batches[-1]) <= size


@pytest.mark.parametrize(("count", "sizes"), [(9, [4, 5]), (10, [4, 4, 2]), (2, [2])])
def test_a_stray_sample_joins_the_batch_before_it(count, sizes):
    assert list(map(len, epoch(count, 4, least=2))) == sizes


def test_the_shuffle_follows_the_seed_and_the_epoch():
    assert epoch(50, 8) == epoch(50, 8)
    assert epoch(50, 8) != epoch(50, 8, seed=1)
    assert epoch(50, 8) != epoch(50, 8, number=1)


def test_balanced_draws_take_each_class_as_often_and_repeat_no_more_than_they_must():
    strata = np.repeat([0, 3, 4, -100], [80, 7, 2, 1])
    drawn = np.concatenate(epoch(90, 8, strata=strata))
    assert np.bincount(strata[drawn]).tolist() == [30, 0, 0, 30, 30]
    times = np.bincount(drawn)
    assert (times[:80].max(), {*times[80:87]}, {*times[87:]}) == (1, {4, 5}, {15})


def test_sorted_labels_are_split_by_class():
    labels = np.repeat([0, 1, 2, 4], [100, 30, 2, 1])
    held = held_out(labels, None, 0.1, seed=0)
    assert np.bincount(labels[held], minlength=5).tolist() == [10, 3, 1, 0, 0]
    assert (held_out(labels, np.arange(len(labels)), 0.1, seed=0) == held).all()
    assert (held_out(labels, None, 0.1, seed=1) != held).any()


def test_a_split_that_would_be_empty_is_refused():
    with pytest.raises(ValueError, match="no class has a second sample"):
        held_out(np.arange(3), None, 0.5, seed=0)


def test_the_fingerprint_sees_any_change_and_no_stride(monkeypatch):
    monkeypatch.setattr(module, "BLOCK_BYTES", 20_000)
    images = np.random.default_rng(0).integers(0, 255, (50, 1, 32, 32), np.uint8)
    variants = [images, images[::-1], images[:, :, ::-1], images.reshape(50, 1, 16, 64)]
    for place in (0, 7, 8191, 19_455, images.size - 1):
        variants.append(images.copy())
        variants[-1].flat[place] += 1
    assert len({fingerprint(variant) for variant in variants}) == len(variants)
    assert fingerprint(np.asfortranarray(images)) == fingerprint(images)


def test_samples_keep_their_side_when_a_set_grows():
    images = np.random.default_rng(0).integers(0, 256, (1020, 1, 2, 2), np.uint8)

    def held(start, seed=0):
        model = cnn.Sequential(cnn.Flatten(), cnn.Linear(4, 2))
        labels = np.arange(start, 1020) % 2
        problem = Problem(model, None, images[start:], labels, validation=0.2, seed=seed)
        return set(problem.validation.rows + start)

    assert len(held(0) & held(20)) >= 190
    assert len(held(0) & held(0, seed=1)) < 70


def test_a_data_set_that_changes_at_random_is_always_split_alike():
    class Noisy(list):
        def __getitem__(self, index):
            return rng.random(4, np.float32), index % 2

    rng, model = np.random.default_rng(0), cnn.Sequential(cnn.Linear(4, 2))
    first, second = (Problem(model, None, Noisy(range(50)), validation=0.2) for _ in range(2))
    np.testing.assert_array_equal(first.validation.rows, second.validation.rows)
