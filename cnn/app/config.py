"""Configs: the YAML files that describe a run, and the presets among them."""

import dataclasses
import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import yaml

from cnn.core.arguments import whole_number
from cnn.data.augment import AUGMENTATIONS
from cnn.data.pictures import Picture
from cnn.models import specs
from cnn.models.sequential import Sequential
from cnn.nn.losses import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss, Loss, MSELoss
from cnn.nn.optim import SGD, Adam, AdamW, Optimizer
from cnn.training.recipe import Recipe, share
from cnn.training.schedules import SCHEDULES

PRESETS = os.path.join(os.path.dirname(__file__), "presets")
MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # with aliases written out, since a few lines of them can stand for billions

LOSSES: dict[str, type[Loss]] = {
    cls.__name__: cls for cls in (CrossEntropyLoss, MSELoss, BCELoss, BCEWithLogitsLoss)
}
OPTIMIZERS: dict[str, type[Optimizer]] = {cls.__name__: cls for cls in (SGD, Adam, AdamW)}


@dataclass(frozen=True)
class Config:
    """A config's keys and their defaults. Values stay as written, and are checked on creation."""

    data: str = "mnist"
    image_size: int | None = None
    picture: Any = None
    init: str | None = None
    model: list[Any] | None = None
    loss: Any = "CrossEntropyLoss"
    optimizer: Any = field(default_factory=lambda: {"Adam": {"lr": 0.001}})
    schedule: Any = "Constant"
    augment: list[Any] | None = None
    epochs: int = 5
    min_steps: int | None = None
    batch_size: int = 64
    validation: float = 0.1
    average: float | None = None
    patience: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for key in ("data", "init"):
            path = getattr(self, key)
            if not (isinstance(path, str) and path) and (key == "data" or path is not None):
                raise ValueError(
                    f"{key} must be a path, not {reprlib.repr(path)}: put it in quotes"
                )
        for key in ("image_size", "min_steps"):
            if getattr(self, key) is not None:
                whole_number(key, getattr(self, key))
        share("validation", self.validation)
        if self.model is not None:
            with _about("model"):
                if not specs.LayerReader(classes=2).read_all(self.model):
                    raise ValueError("list at least one layer")
        self.make_picture()
        self.make_loss()
        self.make_optimizer()
        self.make_recipe()

    def make_model(self, input_shape: tuple[int, ...], classes: int) -> Sequential:
        if self.model is None:
            raise ValueError("the config has no network: list its layers under the key model")
        with _about("model"):
            layers = specs.LayerReader(classes=classes).read_all(self.model)
            return Sequential(*layers, input_shape=input_shape, seed=self.seed)

    def make_picture(self) -> Picture | None:
        """The `picture` key's rule. One without a shape takes `image_size`, if that is set."""
        if self.picture is None:
            return None
        picture = Picture.from_config(self.picture)
        keys = self.picture if isinstance(self.picture, dict) else ()
        if self.image_size is None or "shape" in map(str.lower, keys):
            return picture
        size = self.image_size
        return dataclasses.replace(picture, shape=(picture.shape[0], size, size))

    def make_loss(self) -> Loss:
        with _about("loss"):
            return specs.make(self.loss, LOSSES, "loss")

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
            self.epochs, self.batch_size, schedule, augment, self.average, self.patience, self.seed
        )

    def with_lr(self, lr: float) -> "Config":
        name, arguments = specs.split(self.optimizer)
        others = {key: value for key, value in arguments.items() if key.lower() != "lr"}
        return dataclasses.replace(self, optimizer={name: {"lr": lr, **others}})

    def to_yaml(self) -> str:
        """The text that `parse` reads back, one layer a line."""
        lines = []
        for key, value in vars(self).items():
            if key == "model" and value is not None:
                lines += ["model:", *(f"  - {_pair_or_flow(layer)}" for layer in value)]
            elif value is not None:
                lines.append(f"{key}: {_flow(value)}")
        return "\n".join(lines) + "\n"


def preset_names() -> list[str]:
    return sorted(name[:-5] for name in os.listdir(PRESETS) if name.endswith(".yaml"))


def preset(name: str) -> Config:
    """The preset called `name`."""
    return read(os.path.join(PRESETS, specs.choose(name, preset_names(), "preset") + ".yaml"))


def read(path: str | os.PathLike[str]) -> Config:
    """The config in the file at `path`."""
    with open(path, "rb") as file, _about(os.fspath(path)):
        return parse(file.read(MAX_BYTES + 1))


def parse(text: str | bytes) -> Config:
    """The config in `text`. Whatever is wrong with it is a ValueError."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"a config may have {MAX_BYTES:,} bytes at most; is this another file?")
    try:
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        context = str(error)  # it quotes the lines around the fault
        remedy = "; indent with spaces, not tabs" if r"'\t'" in context else ""
        remedy += "; replace the no-break spaces with plain ones" if "\xa0" in context else ""
        raise ValueError(f"{line}not valid YAML: {error.problem}{remedy}") from error
    except yaml.YAMLError as error:
        raise ValueError("it is not UTF-8 text: save it as that") from error
    except RecursionError as error:
        raise ValueError("it nests too deeply") from error
    if not isinstance(values, dict):
        raise ValueError(f"expected keys such as model and epochs, not {reprlib.repr(values)}")
    keys = [key.name for key in dataclasses.fields(Config)]
    named = {
        specs.choose(key, keys, "key"): None if value in ("none", "None") else value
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


class _Loader(yaml.SafeLoader):
    """Safe YAML without tags, repeated keys or unbounded aliases."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None):
            raise ValueError(f"line {event.start_mark.line + 1}: remove the tag {event.tag!r}")
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = [node]
        for item in nodes:
            if isinstance(item, yaml.SequenceNode):
                nodes += item.value
            elif isinstance(item, yaml.MappingNode):
                seen = set()
                for key, value in item.value:
                    nodes += (key, value)
                    name = key.value.lower() if isinstance(key, yaml.ScalarNode) else key
                    if name in seen:
                        line = key.start_mark.line + 1
                        raise ValueError(f"line {line}: a key is given twice: remove one")
                    seen.add(name)
            if len(nodes) > MAX_VALUES:
                raise ValueError(f"a config may hold {MAX_VALUES:,} values at most")
        return super().construct_document(node)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# PyYAML follows YAML 1.1, where 1e-4 is text and 010 is eight.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"),
        list("-+.0123456789"),
    )
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:int", re.compile(r"^[0-9]+$"), list("0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def _flow(value: Any) -> str:
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": MAX_BYTES}
    return str(yaml.dump([value], Dumper=_Dumper, **options)).strip()[1:-1]


def _pair_or_flow(spec: Any) -> str:
    return _flow(spec)[1:-1] if isinstance(spec, dict) and len(spec) == 1 else _flow(spec)
