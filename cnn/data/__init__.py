"""Data sets, pictures and augmentations."""

from cnn.data.dataset import Dataset, Split, load_dataset

__all__ = ["Dataset", "Split", "load_dataset"]
