"""A run's folder: one process at a time, and never overwritten."""

import contextlib
import fcntl
import functools
import os
import time
from types import TracebackType

from cnn.core.files import write_atomically
from cnn.models.modelfile import RUN_MODEL

MODEL, LAST, CONFIG, METRICS = FILES = (
    RUN_MODEL,
    "last.safetensors",
    "config.yaml",
    "metrics.json",
)
RUNS = "runs"


class RunFolder:
    """Holds the lock on `path` until closed. The system frees it if the process is killed.

    It keeps to the folder that it locked, even if that is renamed and another takes its place.
    """

    def __init__(self, path: str | os.PathLike[str], resume: bool) -> None:
        self._path = path = os.path.expanduser(path)
        self._created = not os.path.lexists(path)
        os.makedirs(path, exist_ok=True)
        self._lock = os.open(path, os.O_RDONLY)
        _open.add(self)
        try:
            self._claim(resume)
        except BaseException:
            self._close()
            raise

    @property
    def path(self) -> str:
        """Where the folder is now, if the system can tell."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._lock)):
                return self._path
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/self/fd/{self._lock}")
        return self._path

    def _claim(self, resume: bool) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another run is writing to {self.path}: wait for it, or choose another folder"
            ) from None
        if self.has(CONFIG) and not self.has(LAST):
            raise ValueError(
                f"{self.path} has a {CONFIG}, but no {LAST}, and a run would replace it: choose "
                "another folder"
            )
        if not resume and any(map(self.has, FILES)):
            raise ValueError(
                f"{self.path} already holds a run: choose another folder, or continue it with "
                "--resume (resume=True in Python)"
            )
        if not self.has(LAST) and (self.has(MODEL) or self.has(METRICS)):
            raise ValueError(f"{self.path} has no {LAST} to resume from: choose another folder")
        drafts = tuple(f".{name}." for name in FILES)  # left by a kill in the middle of a write
        for name in os.listdir(self.path):
            if name.startswith(drafts) and name.endswith(".tmp"):
                os.unlink(self.file(name))

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self in _open:
            if self._created:
                with contextlib.suppress(OSError):
                    os.rmdir(self.path)  # succeeds only if nothing was written
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # a child may not have closed its copy yet
            self._close()

    def _close(self) -> None:
        self._path = self.path
        _open.discard(self)
        os.close(self._lock)
        self._lock = -1

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def has(self, name: str) -> bool:
        return name in os.listdir(self._lock)

    def write(self, name: str, data: bytes) -> None:
        """Make the file hold `data`, leaving it untouched if it does already."""
        opener = functools.partial(os.open, dir_fd=self._lock)
        with contextlib.suppress(FileNotFoundError), open(name, "rb", opener=opener) as file:
            if os.fstat(file.fileno()).st_size == len(data) and file.read() == data:
                return
        write_atomically(self.file(name), data, self._lock)


def _let_go() -> None:
    """A forked child shares its parent's locks, and would keep them if the parent were killed."""
    for folder in list(_open):
        folder._close()


_open: set[RunFolder] = set()
os.register_at_fork(after_in_child=_let_go)


def new_run_path() -> str:
    """A fresh folder under runs/, named by the time."""
    stem, count = os.path.join(RUNS, time.strftime("%Y-%m-%d-%H%M%S")), 1
    while True:
        path = stem if count == 1 else f"{stem}-{count}"
        with contextlib.suppress(FileExistsError):
            os.makedirs(path)
            return path
        count += 1


def newest_run_path(config_text: str) -> str | None:
    """The folder under runs/ that was last started with this resolved config."""
    matches = []
    for name in os.listdir(RUNS) if os.path.isdir(RUNS) else []:
        path = os.path.join(RUNS, name)
        with contextlib.suppress(OSError), open(os.path.join(path, CONFIG), "rb") as file:
            if file.read() == config_text.encode():
                matches.append((os.fstat(file.fileno()).st_mtime_ns, path))
    return max(matches)[1] if matches else None
