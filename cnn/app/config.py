"""Configs: the YAML files that describe a run, and the presets among them."""

import dataclasses
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cnn.app import yaml_text
from cnn.core.arguments import flag, number, whole_number
from cnn.data.augment import AUGMENTATIONS
from cnn.data.pictures import Picture
from cnn.models import specs
from cnn.models.network import PRECISIONS
from cnn.models.sequential import Sequential
from cnn.models.unet import UNet
from cnn.nn import Layer, losses
from cnn.nn.optim import SGD, Adam, AdamW, Optimizer
from cnn.tasks import TASKS
from cnn.training.recipe import Recipe, share
from cnn.training.schedules import SCHEDULES

PRESETS = os.path.join(os.path.dirname(__file__), "presets")

LOSSES: dict[str, type[losses.Loss]] = {
    f"{kind}Loss": getattr(losses, f"{kind}Loss")
    for kind in ("CrossEntropy", "NLL", "MSE", "L1", "SmoothL1", "BCE", "BCEWithLogits")
}
OPTIMIZERS: dict[str, type[Optimizer]] = {cls.__name__: cls for cls in (SGD, Adam, AdamW)}


@dataclass(frozen=True)
class Config:
    """A config's keys and their defaults. Values stay as written, and are checked on creation."""

    data: str = "mnist"
    target: Any = None
    task: str | None = None
    signals: bool | None = None
    image_size: int | None = None
    picture: Any = None
    init: str | None = None
    freeze: float | None = None
    freeze_statistics: bool | None = None
    model: list[Any] | None = None
    precision: str | None = None
    loss: Any = None
    optimizer: Any = field(default_factory=lambda: {"Adam": {"lr": 0.001}})
    schedule: Any = "Constant"
    augment: list[Any] | None = None
    balance: bool | None = None
    epochs: int = 5
    min_steps: int | None = None
    epoch_steps: int | None = None
    batch_size: int = 64
    validation: float = 0.1
    monitor: str | None = None
    average: float | None = None
    patience: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        given = {key: value for key, value in vars(self).items() if value is not None}
        for key in "data", "init":
            path = getattr(self, key)
            if not (isinstance(path, str) and path) and (key == "data" or path is not None):
                raise ValueError(f"{key} must be a path in quotes, not {reprlib.repr(path)}")
        for key in given.keys() & {"image_size", "min_steps", "epoch_steps"}:
            whole_number(key, given[key])
        for key in given.keys() & {"signals", "freeze_statistics", "balance"}:
            flag(key, given[key])
        for key, names in ("task", TASKS), ("precision", PRECISIONS):
            if key in given:
                object.__setattr__(self, key, specs.choose(given[key], names, key))
        number("freeze", self.freeze or 0, 0, 1)
        share("validation", self.validation)
        if self.model is not None and not self.make_layers(outputs=2):
            raise ValueError("model: list at least one layer")
        self.columns()
        self.make_picture()
        self.make_loss()
        self.make_optimizer()
        self.make_recipe()

    def columns(self) -> list[str]:
        """The `target` key as a list of names."""
        listed = self.target if isinstance(self.target, list) else [self.target]
        if not all(type(name) in (str, int) for name in listed if self.target is not None):
            raise ValueError(f"target must name columns, not {reprlib.repr(self.target)}: quote it")
        return [str(name) for name in listed if name is not None]

    def make_layers(self, outputs: int) -> list[Layer]:
        if self.model is None:
            raise ValueError("the config has no network: list its layers under the key model")
        with _about("model"):
            return specs.LayerReader([UNet], outputs).read_all(self.model)

    def make_model(self, input_shape: tuple[int, ...], outputs: int) -> Sequential:
        layers = self.make_layers(outputs)
        with _about("model"):
            return Sequential(*layers, input_shape=input_shape, seed=self.seed)

    def make_picture(self, shape: tuple[int, ...] = ()) -> Picture | None:
        """The `picture` key's rule. One without a shape takes a network's, or `image_size`."""
        if self.picture is None:
            return None
        picture = Picture.from_config(self.picture)
        if isinstance(self.picture, dict) and "shape" in map(str.lower, self.picture):
            return picture
        channels, *sides = shape if len(shape) == 3 else picture.shape
        height, width = sides if self.image_size is None else [self.image_size] * 2
        return dataclasses.replace(picture, shape=(channels, height, width))

    def make_loss(self) -> losses.Loss | None:
        """None leaves it to the task."""
        with _about("loss"):
            return None if self.loss is None else specs.make(self.loss, LOSSES, "loss")

    def make_optimizer(self) -> Optimizer:
        with _about("optimizer"):
            return specs.make(self.optimizer, OPTIMIZERS, "optimizer")

    def make_recipe(self) -> Recipe:
        with _about("schedule"):
            schedule = specs.make(self.schedule or "Constant", SCHEDULES, "schedule")
        with _about("augment"):
            listed = self.augment or []
            listed = listed if isinstance(listed, list) else [listed]
            augment: list[Any] = [
                specs.make(spec, AUGMENTATIONS, "augmentation") for spec in listed
            ]
        return Recipe(
            self.epochs, self.batch_size, schedule, augment, self.average, self.patience,
            self.seed, bool(self.balance), self.monitor,
        )  # fmt: skip

    def with_lr(self, lr: float) -> "Config":
        name, arguments = specs.split(self.optimizer)
        others = {key: value for key, value in arguments.items() if key.lower() != "lr"}
        return dataclasses.replace(self, optimizer={name: {"lr": lr, **others}})

    def overridden(self, options: dict[str, Any]) -> "Config":
        """With these keys, or the optimiser's `lr`. A number of epochs is then final."""
        keys = {specs.choose(key, (*KEYS, "lr"), "option"): v for key, v in options.items()}
        lr = keys.pop("lr", None)
        if "epochs" in keys:
            keys.setdefault("min_steps", None)
        config = dataclasses.replace(self, **keys) if keys else self
        return config if lr is None else config.with_lr(lr)

    def to_yaml(self) -> str:
        """The text that `parse` reads back, one layer a line."""
        lines = []
        for key, value in vars(self).items():
            if key == "model" and value is not None:
                lines += ["model:", *(f"  - {_pair_or_flow(layer)}" for layer in value)]
            elif value is not None:
                lines.append(f"{key}: {yaml_text.flow(value)}")
        return "\n".join(lines) + "\n"


KEYS = [key.name for key in dataclasses.fields(Config)]


def preset_names() -> list[str]:
    return sorted(name[:-5] for name in os.listdir(PRESETS) if name.endswith(".yaml"))


def preset(name: str) -> Config:
    """The preset called `name`."""
    return read(os.path.join(PRESETS, specs.choose(name, preset_names(), "preset") + ".yaml"))


def read(path: str | os.PathLike[str]) -> Config:
    """The config in the file at `path`."""
    with open(os.path.expanduser(path), "rb") as file, _about(os.fspath(path)):
        return parse(file.read(yaml_text.MAX_BYTES + 1))


def parse(text: str | bytes) -> Config:
    """The config in `text`. Whatever is wrong with it is a ValueError."""
    if (values := yaml_text.load(text)) is None:
        raise ValueError("it is empty: expected keys such as model and epochs")
    if not isinstance(values, dict):
        raise ValueError(f"expected keys such as model and epochs, not {reprlib.repr(values)}")
    named = {
        specs.choose(key, KEYS, "key"): None if value in ("none", "None") else value
        for key, value in values.items()
    }
    if "validation" in named and named["validation"] is None:
        named["validation"] = 0
    return specs.construct(Config, named)


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{subject}: {error}") from error


def _pair_or_flow(spec: Any) -> str:
    text = yaml_text.flow(spec)
    return text[1:-1] if isinstance(spec, dict) and len(spec) == 1 else text
