"""A config made concrete: its data, its model and its trainer, as the commands need them."""

import dataclasses
import os
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.app import adapt
from cnn.app import config as configs
from cnn.app.config import Config
from cnn.data import Dataset, Split, load_dataset
from cnn.models import modelfile
from cnn.models.prediction import as_trained
from cnn.models.sequential import Sequential
from cnn.training.metrics import Evaluation
from cnn.training.samples import Samples
from cnn.training.task import Task
from cnn.training.team import Team
from cnn.training.trainer import Trainer

FINE_TUNING_RATE = 0.1  # of the rate of a preset that the user did not choose


@dataclass(frozen=True)
class Job:
    """`config` is resolved: read back from its YAML, it gives the same job."""

    config: Config
    data: Dataset
    trainer: Trainer
    task: Task
    notes: list[str]

    @classmethod
    def prepare(
        cls, preset: str | None, path: str | None, lr: float | None = None, **options: Any
    ) -> "Job":
        """The job of a preset, a config file, or neither. `options` override keys unless None."""
        options = {key: value for key, value in options.items() if value is not None}
        if "epochs" in options:
            options["min_steps"] = None
        config = configs.preset(preset or "default") if path is None else configs.read(path)
        if path is None and config.data != "mnist" and "data" not in options:
            raise ValueError(
                f"the preset {preset} is for {config.data}, which does not come with cnn: "
                "download it, and name its folder with --data"
            )
        config = dataclasses.replace(config, **options)
        saved = None if config.init is None else modelfile.load(config.init)
        data = load_data(config, saved)
        shape, classes, notes = data.train.images.shape[1:], len(data.classes), []
        if classes < 2:
            raise ValueError(f"{config.data} has only the class {data.classes[0]!r}: add another")

        if preset is None and path is None:
            if shape[0] == 3:
                config = dataclasses.replace(configs.preset("photos"), **options)
                notes.append("colour images: using the preset photos")
            if saved is not None and lr is None:
                lr = float(f"{config.make_optimizer().lr * FINE_TUNING_RATE:g}")
        if saved is not None and (path is None or config.model is None):
            config = dataclasses.replace(config, model=adapt.network_of(saved))
        elif path is None:
            config = adapt.to_images(config, shape, classes)
        if lr is not None:
            config = config.with_lr(lr)

        model = config.make_model(shape, classes)
        if saved is not None and adapt.inherit_weights(model, saved, data.classes):
            notes.append(f"the classes differ from those of {config.init}: the last layer is new")
        model.picture = data.picture
        if (picture := config.make_picture()) is not None:
            model.picture = dataclasses.replace(picture, shape=shape)
        trainer = Trainer(model, config.make_optimizer(), config.make_loss())
        validation = config.validation if data.validation is None else _pair(data.validation)
        task = Task(model, trainer.loss, _pair(data.train), data.classes, validation, config.seed)
        config = dataclasses.replace(
            adapt.to_sample_count(config, len(task.training)),
            data=config.data if config.data == "mnist" else _absolute(config.data),
            init=config.init and _absolute(config.init),
        )
        return cls(config, data, trainer, task, notes)

    def describe_data(self) -> str:
        splits = {"training": self.task.training, "validation": self.task.validation}
        counts = [f"{len(split)} {name}" for name, split in splits.items() if split]
        counts += [f"{len(self.data.test)} test"] if self.data.test else []
        size = "×".join(map(str, self.task.input_shape))
        return f"{', '.join(counts)} images of {size} in {len(self.data.classes)} classes"


def load_data(config: Config, saved: Sequential | None) -> Dataset:
    """The config's data. Image files are read as `saved` expects, unless the config says how."""
    if saved is not None and config.picture is None and config.image_size is None:
        return load_for(saved, config.data)
    return load_dataset(config.data, image_size=config.image_size, picture=config.make_picture())


def load_for(model: Sequential, source: str) -> Dataset:
    """The data of `source`, by the model's rule for image files and at the size it trained on."""
    data = load_dataset(source, picture=model.picture)
    sides = (model.input_shape or ())[1:]
    if len(sides) == 2 and sides[0] == sides[1] and sides != data.train.images.shape[2:]:
        return load_dataset(source, image_size=sides[0])
    return data


def final_evaluation(model: Sequential, data: Dataset, config: Config, team: Team) -> Evaluation:
    """A run's reported result: on the test split, or else on what the run validated on."""
    name, split = ("test", data.test) if data.test else ("validation", data.validation)
    if split is not None:
        return Evaluation.of(model, Samples.of(*_pair(split)), data.classes, name, team)
    training, held = Samples.of(*_pair(data.train)).split(config.validation, config.seed, True)
    return Evaluation.of(model, held or training, data.classes, name if held else "training", team)


def evaluate_saved(model: Sequential, source: str) -> Evaluation:
    """`model` on the test split of `source`, else its validation split, else all of it."""
    data = load_for(model, source)
    splits = {"test": data.test, "validation": data.validation, "all": data.train}
    name, split = next((name, split) for name, split in splits.items() if split)
    shape = split.images.shape[1:]
    if model.input_shape not in (None, shape):
        raise ValueError(
            f"the model takes images of shape {model.input_shape}, but {source} gives "
            f"{shape}: name the model's own kind of data with --data"
        )
    classes = model.classes or list(range(model.output_shape(shape)[0]))
    if model.output_shape(shape) != (len(classes),):
        raise ValueError(
            f"the model's output has shape {model.output_shape(shape)}, which is not a score for "
            "each class: only classifiers can be evaluated"
        )
    # The data may hold only some of the model's classes, and may name 7 as a folder does, "7".
    index = {str(label): position for position, label in enumerate(classes)}
    for label in np.flatnonzero(np.bincount(split.labels)):
        if str(data.classes[label]) not in index:
            raise ValueError(
                f"{source} has the class {data.classes[label]!r}, which is none of the model's, "
                f"{reprlib.repr(classes)}: name the model's own kind of data with --data"
            )
    labels = np.array([index.get(str(label), -1) for label in data.classes])[split.labels]
    images = as_trained(model, split.images, source)
    return Evaluation.of(model, Samples.of(images, labels), classes, name, Team())


def _pair(split: Split) -> tuple[Any, Any]:
    return split.images, split.labels


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
