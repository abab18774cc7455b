"""Names what went wrong in a run, with the remedy. A healthy run yields nothing."""

import math

import numpy as np

from cnn.core.arrays import Array
from cnn.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss, NLLLoss
from cnn.training.history import History
from cnn.training.problem import Problem

PARTS = 10  # the loss curve is judged by the means of this many parts
_APPLIED_BY: dict[type, str] = {CrossEntropyLoss: "Softmax", BCEWithLogitsLoss: "Sigmoid"}


class DivergenceError(ValueError, FloatingPointError):
    """The loss or the weights stopped being finite."""


def divergence_cause(problem: Problem, lr: float, steps_done: int) -> str:
    """The likeliest reason for a loss that is not finite."""
    low, high = (problem.rule and problem.rule.input_range) or (0, 1)
    if max(-low, high) > 30:
        return f"the inputs run from {low:g} to {high:g}: scale them to about 1, or pass uint8"
    if steps_done == 0:
        return "no update was made yet, so check the starting weights and your own layers or loss"
    return f"the learning rate {lr:g} is likely too high: try {lr / 10:g}"


def diagnose(history: History, problem: Problem, lr: float, balanced: bool) -> list[str]:
    """What is wrong with the run so far, the root cause first."""
    if (layer := _APPLIED_BY.get(type(problem.loss), "")).lower() == problem.ending:
        return [
            f"The model ends in {layer}, and {type(problem.loss).__name__} applies it again, which "
            "slows learning. Leave that layer out: predict_proba gives probabilities without it."
        ]
    losses = history.curve.points()[1]
    if isinstance(problem.loss, NLLLoss) and losses.min(initial=0) < 0:
        return [
            "The loss is negative, since NLLLoss takes log-probabilities. End the model with "
            "LogSoftmax, or use CrossEntropyLoss."
        ]
    if len(losses) < 2 * PARTS:
        return []
    parts = np.array([part.mean() for part in np.array_split(losses, PARTS)])
    # How far chance alone moves the mean of a part.
    noise = 4 / math.sqrt(sum(history.curve.samples) / PARTS)
    shares = _class_shares(problem, balanced) if history.accuracy else None
    if shares is None:
        found = _unstable(parts, noise, lr)
    else:
        found = (
            _stuck_at_chance(history, shares, problem.task.outputs, parts, lr)
            or _unstable(parts, noise, lr)
            or _low_accuracy(history, shares.max(), parts, lr)
            or _overfitting(history, len(problem.validation or ()))
        )
    return [found] if found else []


def _class_shares(problem: Problem, balanced: bool) -> Array | None:
    """Of the training draws, if each sample has a class."""
    if (strata := problem.strata()) is None:
        return None
    counts = np.bincount(strata[strata >= 0], minlength=1).clip(0, 1 if balanced else None)
    return np.asarray(counts[counts > 0] / counts.sum()) if counts.any() else None


def _stuck_at_chance(
    history: History, shares: Array, classes: int, parts: Array, lr: float
) -> str | None:
    if len(shares) < 2:
        return None
    # Guessing by the classes' frequencies reaches their entropy: ln(classes) if they are even.
    entropy = -float(shares @ np.log(shares))
    level = parts[-2:].mean()
    guessing = 1 - history.accuracy[-1] > 0.85 * (1 - shares.max())
    if not (guessing and 0.97 * entropy < level < 1.1 * math.log(classes)):
        return None
    rate = f"{lr * 100:g}" if lr < 1e-4 else f"{lr / 10:g}, as a high one kills ReLUs"
    return (
        f"The loss is stuck at {level:.2f}, no better than guessing (ln {classes} = "
        f"{math.log(classes):.2f}). Try a learning rate of {rate}; and check that the labels "
        "belong to the images, and that the inputs are scaled to about 1."
    )


def _calm(lr: float) -> str:
    return f"Lower the learning rate to {lr / 10:g}, or use a larger batch or clip_norm."


def _unstable(parts: Array, noise: float, lr: float) -> str | None:
    scale = abs(parts[0])
    lowest = np.minimum.accumulate(parts)
    margin = (0.1 + noise) * scale + 0.25 * np.abs(lowest)
    if parts[-2:].min() > lowest[-1] + margin[-1]:
        return f"The loss rose from {lowest[-1]:.3g} to {parts[-1]:.3g}. {_calm(lr)}"
    jumps = np.diff(parts) > 0.5 * margin[1:]
    if jumps.sum() >= 2:
        low, high = parts[1:].min(), parts[1:].max()
        return f"The loss swings between {low:.3g} and {high:.3g}. {_calm(lr)}"
    return None


def _overfitting(history: History, held_out: int) -> str | None:
    if not held_out:
        return None
    training, validation = history.accuracy[-1], history.validation_accuracy[-1]
    standard_error = math.sqrt(validation * (1 - validation) / held_out)
    if training - validation <= max(0.05, 2 * standard_error):
        return None
    return (
        f"Training accuracy, {training:.1%}, is well above validation accuracy, {validation:.1%}: "
        "the model overfits. Add data, augmentation, dropout or weight decay, or use a smaller one."
    )


def _low_accuracy(history: History, guessing: float, parts: Array, lr: float) -> str | None:
    accuracy = max(history.accuracy[-1:] + history.validation_accuracy[-1:])
    if accuracy >= guessing + 0.6 * (1 - guessing):
        return None
    losses = history.curve.points()[1]
    if losses.max() > 2 * losses[0]:
        return (
            f"The loss rose from {losses[0]:.3g} to {losses.max():.3g}, and the model never "
            f"recovered. {_calm(lr)}"
        )
    if parts[-2:].mean() < 0.9 * parts[4:6].mean():  # still learning
        return None
    which = "Training and validation accuracy are both" if history.validation else "Accuracy is"
    return (
        f"{which} stuck low, at {accuracy:.1%} or less: the model underfits. Use a larger "
        "one, more epochs, another learning rate, or less augmentation and weight decay."
    )
