"""All that resuming needs, its form as last.safetensors, and when a run's files are written."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cnn.models import modelfile
from cnn.models.meaning import Meaning
from cnn.models.modelfile import TRAINING, Tensors
from cnn.training.folder import LAST, MODEL, RunFolder
from cnn.training.history import History
from cnn.training.team import Team

T = TypeVar("T")

CHECKPOINT_SECONDS = 60.0  # within a long epoch
LARGE_BYTES = 4 << 20  # a checkpoint past this may take longer to write than an epoch to run
WRITING_SHARE = 0.05  # of the run, for such checkpoints
CHECKSUMS = {"data", "test_data"}  # format 1 made these of files and labels that it read otherwise
UNCONFIRMED = "warning: this may not be the data that the run began with, in cnn 0.1.0"


@dataclass
class Position:
    """Where a run stands, between two chunks."""

    lr: float  # the optimiser's own rate, before the schedule
    first_epoch: int  # epochs of this trainer's earlier fits, so that no shuffle repeats
    step: int = 0  # within the epoch, like the next three
    loss_sum: float = 0.0
    correct: int = 0
    counted: int = 0  # the labels, of samples or pixels, that were not ignored
    averaged_steps: int = 0
    finished: bool = False
    target_scale: list[list[float]] | None = None  # means and deviations, if standardised
    from_format_1: bool = False  # it splits without regard to copies, and trusts any validation


@dataclass
class Checkpoint:
    """`settings` identifies the run. `groups` holds the optimiser's state and the like, by name."""

    settings: dict[str, Any]
    position: Position
    history: History
    weights: Tensors
    groups: dict[str, Tensors] = field(default_factory=dict)
    description: dict[str, Any] = field(default_factory=dict)  # of the model, or its annotations

    def encode(self, model_description: dict[str, Any]) -> bytes:
        """A model file of the latest weights, with the rest beside them."""
        tensors = dict(self.weights)
        for group, members in self.groups.items():
            tensors |= {f"{TRAINING}{group}/{key}": value for key, value in members.items()}
        training = {
            "settings": self.settings,
            "position": vars(self.position),
            "history": self.history.as_dict() | {"curve": vars(self.history.curve)},
        }
        return modelfile.encode({**model_description, "training": training}, tensors)

    @classmethod
    def read(cls, path: str) -> "Checkpoint":
        description, tensors = modelfile.read(path)
        try:
            training = description.pop("training")
            position, history = Position(**training["position"]), training["history"]
            checkpoint = cls(dict(training["settings"]), position, History.from_dict(history), {})
            if description["format_version"] == 1:
                checkpoint._migrate()
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a checkpoint: choose another folder") from error
        checkpoint.description = description
        for name, tensor in tensors.items():
            if name.startswith(TRAINING):
                group, _, key = name.removeprefix(TRAINING).partition("/")
                checkpoint.groups.setdefault(group, {})[key] = tensor
            else:
                checkpoint.weights[name] = tensor
        return checkpoint

    def _migrate(self) -> None:
        settings, position = self.settings, self.position
        position.from_format_1, position.counted = True, position.step * settings["batch_size"]
        if settings["validation"]:
            self.history.monitor = "accuracy" if settings["classes"] else "loss"
        loss = settings["loss"][1] if isinstance(settings["loss"], list) else {}
        labels = dict(enumerate(settings["classes"] or ()))
        if isinstance(label := labels.get(loss.get("ignore_index", -1)), int):  # it was a place
            loss["ignore_index"] = label
        if settings["classes"] is None:  # its task was not worked out, nor its labels named
            del settings["classes"]
        settings["balance"] = False

    def refuse_changes(self, current: dict[str, Any], folder: str) -> bool:
        """Raise unless this saved run has the current settings. True if its data is in doubt."""
        saved, current = self.settings, json.loads(json.dumps(current, default=str))
        if self.position.from_format_1:
            changed = [key for key in saved if not _extends(current.get(key), saved[key])]
        else:
            changed = [key for key in saved | current if saved.get(key) != current.get(key)]
        if changed and not (self.position.from_format_1 and set(changed) <= CHECKSUMS):
            raise ValueError(
                f"{folder} was started with other settings ({', '.join(changed)}): resume it with "
                "the same ones, or choose another folder"
            )
        return bool(changed)


def _extends(new: Any, old: Any) -> bool:
    """Whether `new` is `old`, but for arguments that classes have gained since format 1."""
    if isinstance(new, dict) and isinstance(old, dict):
        return all(_extends(new.get(key), value) for key, value in old.items())
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_extends, new, old))
    return bool(new == old) or (isinstance(old, str) and str(new).startswith(f"{old[:-1]}, "))


def identify(part: Any) -> Any:
    """A setting in a form that is equal in two processes exactly when the setting is."""
    if dataclasses.is_dataclass(part):
        return repr(part)
    if hasattr(part, "config"):
        return [type(part).__name__, part.config()]
    return getattr(part, "__name__", type(part).__name__)


class Saver:
    """Keeps the best model and the checkpoint in `folder`, which rank 0 alone has, if any does.

    Every member of the team makes every call. `current` gives the run's state.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        team: Team,
        model: Meaning,
        current: Callable[[], Checkpoint],
    ) -> None:
        self.folder, self._team, self._model, self._current = folder, team, model, current
        self._written: Tensors | None = None
        self._saved_at, self._rest = time.monotonic(), 0.0

    def read(self) -> Checkpoint | None:
        return self._in_folder(lambda at: Checkpoint.read(at.file(LAST)) if at.has(LAST) else None)

    def refuse_changes(self, saved: Checkpoint, settings: dict[str, Any]) -> bool | None:
        return self._in_folder(lambda folder: saved.refuse_changes(settings, folder.path))

    def write_start(self, best: Tensors, finished: bool) -> None:
        """A kill may have left the model an epoch ahead, and anything may have damaged it."""

        def write(folder: RunFolder) -> None:
            if finished:
                with contextlib.suppress(OSError, ValueError):
                    modelfile.read(folder.file(MODEL))
                    return
            (self._write_best if folder.has(LAST) else self._write)(folder, best)

        self._in_folder(write)

    def write_if_overdue(self, best: Tensors) -> None:
        self._in_folder(lambda folder: self._write(folder, best, CHECKPOINT_SECONDS))

    def write_epoch(self, best: Tensors, finished: bool) -> None:
        self._in_folder(lambda folder: self._write(folder, best, 0 if finished else self._rest))

    def write_best(self, best: Tensors) -> None:
        self._in_folder(lambda folder: self._write_best(folder, best))

    def _in_folder(self, work: Callable[[RunFolder], T]) -> T | None:
        return self._team.from_leader(lambda: None if self.folder is None else work(self.folder))

    def _write_best(self, folder: RunFolder, best: Tensors) -> None:
        if best and best is not self._written:
            folder.write(MODEL, modelfile.encode(modelfile.describe(self._model), best))
            self._written = best

    def _write(self, folder: RunFolder, best: Tensors, unless_within: float = 0) -> None:
        if (began := time.monotonic()) - self._saved_at < unless_within:
            return
        self._write_best(folder, best)
        data = self._current().encode(modelfile.describe(self._model))
        folder.write(LAST, data)
        self._saved_at = time.monotonic()
        rest = (self._saved_at - began) / WRITING_SHARE if len(data) > LARGE_BYTES else 0
        self._rest = min(rest, CHECKPOINT_SECONDS)
