"""Data sets, the input rule and augmentations."""

from typing import TYPE_CHECKING, Any

from cnn.data.dataset import Dataset, Split

if TYPE_CHECKING:
    from cnn.data.loading import load_dataset
else:

    def __getattr__(name: str) -> Any:  # a model needs its input rule, but none of the readers
        if name != "load_dataset":
            raise AttributeError(f"module 'cnn.data' has no attribute {name!r}")
        from cnn.data.loading import load_dataset

        return load_dataset


__all__ = ["Dataset", "Split", "load_dataset"]
