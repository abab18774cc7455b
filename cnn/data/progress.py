"""Progress bars that are safe to fork under."""

import os
import threading
import weakref
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    """tqdm's own lock is shared with forked children, and stays held if one is killed."""

    monitor_interval = 0  # the monitoring thread would take the lock at any moment


def _renew() -> None:
    _Bar.set_lock(threading.RLock())
    _Bar._instances = weakref.WeakSet()  # type: ignore[attr-defined]


_renew()
os.register_at_fork(after_in_child=_renew)


def bar(**arguments: Any) -> "tqdm[Any]":
    return _Bar(**arguments)
