"""A config made concrete: its data, its model and what that is to learn."""

import copy
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cnn.app import adapt, datasets, finetuning
from cnn.app import config as configs
from cnn.app.config import Config
from cnn.data import Dataset
from cnn.models import ends
from cnn.models.module import Module
from cnn.nn.losses import CrossEntropyLoss, NLLLoss
from cnn.training.evaluation import Evaluation, evaluate
from cnn.training.loop import Loop
from cnn.training.problem import Problem
from cnn.training.team import Team

FINE_TUNING_RATE = 0.1  # of the rate of a preset that is written for training from scratch


@dataclass(frozen=True)
class Job:
    """`config` is resolved: read back from its YAML, it gives the same job."""

    config: Config
    data: Dataset
    model: Module
    problem: Problem
    notes: list[str]
    has_new_head: bool = False  # on a trained body

    @classmethod
    def prepare(cls, preset: str | None, path: str | None, options: dict[str, Any]) -> "Job":
        """The job of a preset, a config file, or neither. `options` override their keys."""
        config = configs.preset(preset or "default") if path is None else configs.read(path)
        if path is None and config.data != "mnist" and "data" not in options:
            raise ValueError(
                f"the preset {preset} is for {config.data}, which does not come with cnn: "
                "download it, and name its folder with --data"
            )
        asked, is_open = config.overridden(options), preset is None and path is None
        saved = None if asked.init is None else finetuning.open_model(asked.init)
        pretrained = asked.init is not None and finetuning.is_pretrained(asked.init)
        data = datasets.read(asked, saved, pretrained=pretrained, photos=is_open)
        notes = data.notes + (data.copy_notes() if asked.data != "mnist" else [])
        if data.task in ("classification", "segmentation") and len(data.classes) < 2:
            raise ValueError(f"{asked.data} has only the class {data.classes[0]!r}: add another")

        if is_open:
            name, reason = adapt.preset_for(data, has_init=saved is not None)
            config = configs.preset(name) if reason else config
            notes += [f"{reason}: using the preset {name}"] if reason else []
            if saved is not None:
                factor = finetuning.rate_factor(saved) if config.init else FINE_TUNING_RATE
                config = config.with_lr(float(f"{config.make_optimizer().lr * factor:.2g}"))
            elif config.init is not None:
                saved = _default_backbone(config.init)
        if path is None:
            config = config if saved is None else replace(config, model=None)
            config = adapt.to_data(config, data, asked.data == "mnist")
        config = config.overridden(options)

        model, has_new_head = _network(config, data, saved)
        if saved is not None:
            notes.append(f"fine-tuning {config.init}" + ", with a new last layer" * has_new_head)
        problem = problem_of(model, data, config)
        weighs = getattr(problem.given_loss, "weight", None) is not None
        if problem.uneven and config.balance is None and not weighs:
            config = replace(config, balance=True)
            if path is None and "augment" not in options:
                config = adapt.to_rare_classes(config, problem)
            notes.append("the classes are uneven: each is drawn equally often")
        return cls(_resolved(config, problem), data, model, problem, notes, has_new_head)

    @classmethod
    def of_format_1(cls, config: Config, started: Module) -> "Job":
        """The job of a run of format 1, which keeps the rule that its model was `started` with."""
        data = datasets.read_for_format_1(started, config.data)
        model = config.make_model(data.train.images.shape[1:], len(data.classes))
        return cls(config, data, model, problem_of(model, data, config), data.notes)

    def make_loop(self, team: Team, progress: bool = True) -> Loop:
        config, problem = self.config, self.problem
        if (passes := adapt.passes_per_epoch(config, count := len(problem.training))) > 1:
            problem = copy.copy(problem)
            problem.training = problem.training.at(np.tile(np.arange(count), passes))
        optimizer, recipe = config.make_optimizer(), config.make_recipe()
        return Loop(
            self.model, optimizer, problem, recipe, team, progress, precision=config.precision
        )

    def evaluate(self, team: Team) -> Evaluation:
        """A run's reported result: on the test split, or else on what the run validated on."""
        if self.data.test:
            return evaluate(self.model, self.data, team=team)
        held = self.problem.validation
        samples, name = (held, "validation") if held else (self.problem.training, "training")
        return Evaluation.of(self.model, samples, name, team)

    def describe_data(self) -> str:
        problem, shape = self.problem, self.problem.input_shape
        splits = {"training": problem.training, "validation": problem.validation}
        counts = (
            f"{len(s)} {name}" for name, s in (splits | {"test": self.data.test}).items() if s
        )
        samples = f"{'images' if len(shape) == 3 else 'signals'} of {'×'.join(map(str, shape))}"
        return f"{', '.join(counts)} {samples}, to learn {problem.task.summary()}"


def problem_of(model: Module, data: Dataset, config: Config) -> Problem:
    return Problem(model, config.make_loss(), data, validation=config.validation, seed=config.seed)


def _default_backbone(name: str) -> Module:
    try:
        return finetuning.open_model(name)
    except OSError as error:
        raise OSError(f"{error}, with --init. Or --preset photos trains from scratch") from error


def _network(config: Config, data: Dataset, saved: Module | None) -> tuple[Module, bool]:
    """The model to train, and whether it is `saved` with a new head."""
    shape, outputs = data.train.images.shape[1:], adapt.output_count(data)
    has_new_head = saved is not None and not finetuning.knows(saved, data, outputs)
    model: Module
    if saved is None or config.model is not None:
        model = config.make_model(shape, outputs)
        if saved is not None:
            finetuning.copy_weights(saved, model, with_head=not has_new_head)
    else:
        model, saved.seed = saved, config.seed
        if has_new_head:
            finetuning.replace_head(model, outputs)
        loss = config.make_loss()
        if isinstance(loss, CrossEntropyLoss) or (has_new_head and not isinstance(loss, NLLLoss)):
            finetuning.end_in_scores(model)
        model.build(shape)
    if (np.prod(ends.ending(model)[0][1:]) > 1) < adapt.is_per_pixel(data):
        raise ValueError(
            f"{config.data} has a target for each pixel, but the network gives one answer for a "
            "whole image: use --preset masks, without --init"
        )
    finetuning.freeze(model, config)
    if config.precision not in (None, "auto"):  # which leaves the model's answers alike on any CPU
        model.precision = config.precision
    return model, has_new_head


def _resolved(config: Config, problem: Problem) -> Config:
    init = config.init
    return replace(
        config,
        data=config.data if config.data == "mnist" else _absolute(config.data),
        init=init if init is None or finetuning.is_pretrained_name(init) else _absolute(init),
        loss=config.loss or type(problem.given_loss).__name__,
        epochs=adapt.epochs_for(config, len(problem.training)),
        min_steps=None,
    )


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
