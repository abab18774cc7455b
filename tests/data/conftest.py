import pytest

from cnn.data import load_dataset


@pytest.fixture(scope="session")
def digits():
    return load_dataset("mnist").train.images[:2000].copy()
