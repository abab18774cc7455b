"""What a model is to learn. Its task and input rule are decided here, once, from all the data."""

import contextlib
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array, as_batch
from cnn.data import Dataset, Split
from cnn.data.copies import find_copies
from cnn.data.layout import flat_shape
from cnn.data.rule import InputRule
from cnn.models import ends
from cnn.models.description import plain
from cnn.models.model import Model
from cnn.models.tiling import Tiler
from cnn.nn.losses import Loss
from cnn.nn.tracing import trace_layer
from cnn.tasks import Task, choose_task, task_named
from cnn.tasks.base import FEW_SAMPLES, Lesson
from cnn.tasks.categorical import IGNORED
from cnn.tasks.classification import are_uneven
from cnn.training.recipe import share
from cnn.training.samples import Given, Samples, held_out
from cnn.training.sources import Arrays, fingerprint


def worth_holding_out(count: int, share: float) -> bool:
    """Whether that share of `count` samples would judge well enough to repay its absence."""
    return count * share >= FEW_SAMPLES / 2


class Problem:
    """The arguments are those of `Trainer.fit`. Without a `loss`, the task's own is taken."""

    def __init__(
        self,
        model: Model,
        loss: Loss | None,
        data: Any,
        labels: Any = None,
        *,
        classes: Sequence[Any] | None = None,
        task: str | None = None,
        validation: Any = None,
        seed: int = 0,
    ) -> None:
        if isinstance(data, Dataset):
            if data.validation is not None and (validation is None or np.isscalar(validation)):
                validation = data.validation
            data = data.train
        self._share, self._seed = 0.0, seed
        if np.isscalar(validation):
            share("validation, unless it is data,", validation)
            self._share, validation = float(validation), None  # type: ignore[arg-type]
        given = Given.of(data, labels, model, "images", bool(self._share))
        if given.classes is not None and classes is not None and list(classes) != given.classes:
            raise ValueError("the data set names its own classes: leave classes out")
        self.rule = _input_rule(model, given)
        shapes = [array.shape[1:] for array in given.source.specimens]
        self.input_shape: Any = tuple(shapes) if self.rule is None else self.rule.shape
        model.build(self.input_shape)
        self.output_shape, self.ending, self._squeezed = ends.ending(model)
        self.targets = given.source.survey()

        self.task = self._learn_task(model, loss, given, classes, task or given.task)
        self.given_loss = loss or self.task.default_loss(self.output_shape)
        self.loss = for_encoded_targets(self.given_loss)
        self.loss_is_a_sum = getattr(loss, "reduction", None) == "sum"
        if self.rule and self.rule.picture and not given.rule and Tiler(model).takes_any_size:
            native = dataclasses.replace(self.rule.picture, mode="native")
            self.rule = dataclasses.replace(self.rule, picture=native)

        encode = self.task.encoder(self.output_shape, given.classes)
        self._groups = given.groups
        self._all = Samples.of(given, self.rule.apply if self.rule else as_batch, encode)
        self._labels = self._all.all_labels()
        self.training: Samples = self._all
        self.validation = (
            None if validation is None else self._check_validation(model, validation, given.classes)
        )
        self.split()
        if self.uneven:
            self.report_balanced_accuracy()

    def _learn_task(
        self, model: Model, loss: Loss | None, given: Given, classes: Any, name: str | None
    ) -> Task:
        classes = given.classes if classes is None else plain(list(classes))
        ignore = _ignored_label(loss, classes, by_value=given.classes is not None)
        by_index = model.task is None or model._task_options[1].get("indexed", False)
        lesson = Lesson(
            self.targets, self.output_shape, loss, classes, model.classes, ignore, by_index
        )
        kind = choose_task(lesson) if name is None else task_named(name)
        if model.task not in (None, kind.name):  # its classes meant something else
            lesson = dataclasses.replace(lesson, known=None)
        palette = given.palette
        if given.classes and lesson.knows_every_class:  # the encoder finds them by name
            lesson = dataclasses.replace(lesson, classes=lesson.known)
            palette = getattr(model.get_task(), "palette", None) or palette
        task = dataclasses.replace(kind.learn(lesson), ending=self.ending)
        # A data set's indices are its own affair: its user has files with names or values.
        own: dict[str, Any] = {"palette": palette, "indexed": False} if given.classes else {}
        return dataclasses.replace(task, **{k: v for k, v in own.items() if hasattr(task, k)})

    def report_balanced_accuracy(self) -> None:
        self.task = dataclasses.replace(self.task, uneven=True)  # type: ignore[call-arg]

    def for_loss(self, encoded: Array) -> Array:
        targets = self.task.for_loss(encoded, self.loss, self.output_shape)
        return targets[:, 0] if self._squeezed else targets

    def _check_validation(self, model: Model, data: Any, classes: Any) -> Samples:
        is_pair = isinstance(data, tuple | list) and len(data) == 2 and not _is_item(data[1])
        images, labels = data if is_pair else (data, None)
        given = Given.of(images, labels, model, "validation")
        encode = self.task.encoder(self.output_shape, given.classes or classes)
        samples = Samples.of(given, seen_by(self.rule, given, "validation"), encode)
        for inputs, targets in samples.blocks():  # so that a fault shows now, not after an epoch
            if not np.isfinite(targets).all():
                raise ValueError("the validation labels hold NaN or infinite values: remove those")
            several = isinstance(inputs, tuple)
            shape = tuple(x.shape[1:] for x in inputs) if several else inputs.shape[1:]
            if shape != self.input_shape:
                raise ValueError(
                    f"validation images have shape {shape} and training images "
                    f"{self.input_shape}: prepare both in the same way"
                )
            if not isinstance(given.source, Arrays):
                break
        return samples

    def split(self, by_content: bool = True) -> None:
        """Hold out the share for validation, if one was asked for."""
        if not self._share:
            return
        source, strata = self._all.source, self.strata(self._all)
        source.will_be_split()
        strata = np.zeros(len(source), np.intp) if strata is None else strata
        strata = np.where(strata < 0, strata.max() + 1, strata)
        prints = source.fingerprints() if by_content else None
        firsts = None if prints is None else find_copies(prints, self._groups)
        steady = prints if source.is_steady() else None  # a resumed run must split alike
        held = held_out(strata, firsts, self._share, self._seed, steady)
        self.training, self.validation = self._all.at(~held), self._all.at(held)

    def strata(self, samples: Samples | None = None) -> Array | None:
        """The class of each training sample, if the task has one for each."""
        strata = None if self._labels is None else self.task.strata(self._labels)
        return None if strata is None else strata[(samples or self.training).rows]

    @property
    def uneven(self) -> bool:
        """Whether some classes have far fewer training samples than others."""
        return (strata := self.strata()) is not None and are_uneven(strata)

    def subset(self, count: int) -> "Problem":
        """This problem with about `count` of the training samples, some of every class."""
        part, total = copy.copy(self), len(self.training)
        if count < total:
            strata = np.zeros(total, np.intp) if (found := self.strata()) is None else found
            order = np.random.default_rng([self._seed, 3]).permutation(total)
            order = order[np.argsort(strata[order], kind="stable")]
            firsts = np.flatnonzero(np.diff(strata[order], prepend=-1))
            chosen = np.union1d(np.arange(count) * total // count, firsts)
            part.training = self.training.at(np.sort(order[chosen]))
        return part

    def copy_notes(self) -> list[str]:
        """Lines on the images that validation arrays of the user's share with the training set."""
        whole, held = self._all, self.validation
        if held is None or held.source is whole.source or self.rule is None:
            return []
        if not (isinstance(whole.source, Arrays) and isinstance(held.source, Arrays)):
            return []
        train, validation = (
            Split(source.specimens[0], source.targets, names, self._groups)
            for source, names in ((whole.source, whole.names), (held.source, held.names))
        )
        return Dataset(train, None, [], validation).copy_notes()

    def describe(self, model: Model) -> None:
        """Tell `model` what its inputs are like, and what its outputs mean."""
        if model.input_rule != self.rule:
            model.input_rule = self.rule
        model.set_task(self.task)

    def fingerprint(self) -> int:
        """A checksum of the training and validation data."""
        labels, ignored = self._labels, getattr(self.given_loss, "ignore_index", IGNORED)
        if labels is not None and ignored != IGNORED:
            labels = np.where(labels == IGNORED, ignored, labels)
        arrays, held = self._all.source.identity(labels), self.validation
        if held is not None and held.source is not self._all.source:
            arrays += held.source.identity(held.all_labels())
        return fingerprint(*arrays)


def seen_by(rule: InputRule | None, given: Given, name: str) -> Any:
    """The function that makes of `given`'s inputs what a network with this `rule` sees."""
    if rule is None:
        return as_batch
    if given.rule == rule:
        return rule.apply
    return lambda images: rule.prepare(images, name)


def _is_item(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) in (2, 3) and np.ndim(value[0]) > 1


def _input_rule(model: Model, given: Given) -> InputRule | None:
    """The training set's rule, but for what a trained model already expects."""
    (images, *others), old = given.source.specimens, model.input_rule
    if others:
        return None
    rule = given.rule
    if rule is None:
        rule = InputRule.of(images, model.input_shape or _accepted_shape(model, images.shape[1:]))
        if old is not None and old.picture and rule.shape in (old.shape, old.picture.shape):
            rule = dataclasses.replace(rule, picture=old.picture, resized=old.resized)
    if old is not None and old.has_the_units_of(rule, images):
        rule = dataclasses.replace(rule, offset=old.offset, scale=old.scale)
    low, high = rule.input_range or (0, 1)
    if old is not None and old.input_range == (0, 1) and (low < -0.3 or high > 1.3):
        nodes = model.graph(rule.shape).nodes
        if any(node.op == "normalize" and node.inputs[0].op == "input" for node in nodes):
            return rule.unit_scaled()  # its own scaling is for pixels, as a pretrained model's is
    return rule


def _accepted_shape(model: Model, shape: Shape) -> Shape | None:
    """The samples' own `shape`, or that of the images in them, if the network takes it."""
    grey = (1, *shape) if len(shape) < 3 else None
    square = flat_shape(shape[0]) if len(shape) == 1 else None
    for candidate in filter(None, (shape, grey, square)):
        with contextlib.suppress(ValueError):
            trace_layer(model, [candidate], False)
            return candidate
    return None


def _ignored_label(loss: Loss | None, classes: list[Any] | None, by_value: bool) -> Any:
    """The user's own label that the loss's `ignore_index` stands for."""
    index = getattr(loss, "ignore_index", IGNORED)
    if classes is None:
        return index
    if by_value and (named := [label for label in classes if str(label) == str(index)]):
        return named[0]
    are_values = by_value and not any(isinstance(label, str) for label in classes)
    return classes[index] if 0 <= index < len(classes) and not are_values else index


def for_encoded_targets(loss: Loss) -> Loss:
    if getattr(loss, "ignore_index", IGNORED) == IGNORED or "ignore_index" not in loss.config():
        return loss
    return type(loss)(**loss.config() | {"ignore_index": IGNORED})
