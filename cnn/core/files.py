"""Writing files so that a crash never leaves half of one."""

import contextlib
import os
import threading


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace `path` with `data`. After any failure it holds the old bytes or the new."""
    folder, name = os.path.split(os.path.realpath(path))
    draft = os.path.join(folder, f".{name}.{threading.get_native_id()}.tmp")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, os.path.join(folder, name))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
