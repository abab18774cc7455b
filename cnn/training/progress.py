"""Progress on stderr: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from typing import Any

from cnn.data.names import printable
from cnn.tasks.base import shown, spoken
from cnn.training.history import History

LINE_SECONDS = 10.0


class Progress:
    """Reports a run of `epochs` epochs, unless it is not `shown`."""

    def __init__(self, epochs: int, shown: bool) -> None:
        self.epochs, self.shown = epochs, shown
        self._bar: Any = None

    def start(self, steps: int, steps_done: int) -> None:
        """Each epoch has `steps` steps."""
        self.steps = steps
        self._began = self._last_line = time.monotonic()
        self._first = self._done = steps_done
        self._samples = 0
        if self.shown and sys.stderr.isatty():
            from cnn.data.progress import bar

            self._bar = bar(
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
        if history.monitor is not None:
            name = history.monitor.removeprefix("-")
            label = "validation" if name == "accuracy" else f"validation {spoken(name)}"
            fields.append(f"{label} {shown(name, history.validation[name][-1])}")
        self.say("  ".join([*fields, f"lr {history.lr[-1]:.2g}", self._pace()]))

    def say(self, line: str) -> None:
        self._last_line, line = time.monotonic(), printable(line)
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
