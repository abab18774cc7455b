"""What the readers are asked for, and what they hand back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cnn.core.arrays import Array
from cnn.data.pictures import Picture
from cnn.data.rule import InputRule


@dataclass(frozen=True)
class Request:
    """The arguments of `load_dataset`. Readers add to `notes` what the user should be told."""

    image_size: int | None = None
    picture: Picture | None = None
    rule: InputRule | None = None
    photos: Picture | None = None
    target: tuple[str, ...] = ()
    task: str | None = None
    signals: bool = False
    keep_depth: bool = False
    notes: list[str] = field(default_factory=list)


class Samples(NamedTuple):
    """One split, with its labels as the files give them."""

    images: Array
    labels: Array
    source: str
    names: list[str] | None = None
    groups: Array | None = None
    columns: tuple[str, ...] | None = None  # as in an input rule


class Found(NamedTuple):
    """A data set's splits by name, and what its reader already knows of the rule and the task."""

    splits: dict[str, Samples]
    rule: InputRule
    task: str | None = None
    classes: list[object] | None = None  # if given, the labels are in their final form
    palette: list[str] | None = None
