"""Progress on stderr: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from typing import Any

from cnn.training.history import History

LINE_SECONDS = 10.0


class Progress:
    """Reports a run of `epochs` epochs of `steps` steps each, unless it is not `shown`."""

    def __init__(self, epochs: int, steps: int, shown: bool) -> None:
        self.epochs, self.steps, self.shown = epochs, steps, shown
        self._bar: Any = None

    def start(self, steps_done: int) -> None:
        self._began = self._last_line = time.monotonic()
        self._first = self._done = steps_done
        self._samples = 0
        if self.shown and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                total=self.epochs * self.steps,
                initial=steps_done,
                leave=False,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
            )

    def advance(self, steps: int, samples: int, loss: float, lr: float) -> None:
        self._done += steps
        self._samples += samples
        due = time.monotonic() - self._last_line > LINE_SECONDS and self._done % self.steps
        if self._bar is None and not due:
            return
        epoch = f"epoch {(self._done - 1) // self.steps + 1}/{self.epochs}"
        status = f"loss {loss:.4f}  lr {lr:.2g}  {self._pace()}"
        if self._bar is None:
            self.say(f"{epoch}  step {self._done % self.steps}/{self.steps}  {status}")
        else:
            self._bar.set_description_str(f"{epoch}  {status}", refresh=False)
            self._bar.update(steps)

    def epoch(self, history: History) -> None:
        fields = [f"epoch {history.epochs}/{self.epochs}", f"loss {history.loss[-1]:.4f}"]
        if history.accuracy:
            fields.append(f"accuracy {history.accuracy[-1]:.2%}")
        if history.validation_accuracy:
            fields.append(f"validation {history.validation_accuracy[-1]:.2%}")
        elif history.validation_loss:
            fields.append(f"validation loss {history.validation_loss[-1]:.4f}")
        self.say("  ".join([*fields, f"lr {history.lr[-1]:.2g}", self._pace()]))

    def say(self, line: str) -> None:
        self._last_line = time.monotonic()
        if self._bar is not None:
            self._bar.write(line, file=sys.stderr)
        elif self.shown:
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _pace(self) -> str:
        seconds = max(time.monotonic() - self._began, 1e-9)
        left = round(seconds / (self._done - self._first) * (self.epochs * self.steps - self._done))
        return f"{self._samples / seconds:,.0f} images/s  {left // 60}:{left % 60:02} left"
