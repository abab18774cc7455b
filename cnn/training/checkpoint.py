"""All that resuming needs, and its form as last.safetensors."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from cnn.models import modelfile
from cnn.models.modelfile import TRAINING, Tensors
from cnn.training.history import Curve, History


@dataclass
class Position:
    """Where a run stands, between two chunks."""

    lr: float  # the optimiser's own rate, before the schedule
    first_epoch: int  # epochs of this trainer's earlier fits, so that no shuffle repeats
    step: int = 0  # within the epoch, like the next two
    loss_sum: float = 0.0
    correct: int = 0
    averaged_steps: int = 0
    finished: bool = False


@dataclass
class Checkpoint:
    """`settings` identifies the run. `groups` holds the optimiser's state and the like, by name."""

    settings: dict[str, Any]
    position: Position
    history: History
    weights: Tensors
    groups: dict[str, Tensors] = field(default_factory=dict)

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
            training = description["training"]
            history = History(**training["history"])
            history.curve = Curve(**training["history"]["curve"])
            checkpoint = cls(
                dict(training["settings"]), Position(**training["position"]), history, {}
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a checkpoint: choose another folder") from error
        for name, tensor in tensors.items():
            if name.startswith(TRAINING):
                group, _, key = name.removeprefix(TRAINING).partition("/")
                checkpoint.groups.setdefault(group, {})[key] = tensor
            else:
                checkpoint.weights[name] = tensor
        return checkpoint


def identify(part: Any) -> Any:
    """A setting in a form that is equal in two processes exactly when the setting is."""
    if dataclasses.is_dataclass(part):
        return repr(part)
    if hasattr(part, "config"):
        return [type(part).__name__, part.config()]
    return getattr(part, "__name__", type(part).__name__)


def refuse_changes(saved: dict[str, Any], current: dict[str, Any], folder: str) -> None:
    """Raise unless the settings of a saved run are the current ones."""
    changed = [key for key in saved | current if _text(saved.get(key)) != _text(current.get(key))]
    if changed:
        raise ValueError(
            f"{folder} was started with other settings ({', '.join(changed)}): resume it with "
            "the same ones, or choose another folder"
        )


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
