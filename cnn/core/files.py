"""Writing files so that a crash never leaves half of one."""

import contextlib
import functools
import os
import stat
import threading


def write_atomically(path: str | os.PathLike[str], data: bytes, folder: int | None = None) -> None:
    """Replace `path` with `data`. After any failure it holds the old bytes or the new.

    With `folder`, a descriptor, the file of that name is written there, wherever it has moved.
    """
    if folder is None:
        target = os.path.realpath(os.path.expanduser(path))
    else:
        target = os.path.basename(path)
    parent, name = os.path.split(target)
    draft = os.path.join(parent, f".{name}.{threading.get_native_id()}.tmp")
    try:
        with open(
            draft, "wb", opener=functools.partial(os.open, mode=0o666, dir_fd=folder)
        ) as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_access(os.stat(target, dir_fd=folder), file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """A file that replaces another is open to the same people."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(PermissionError):  # some file systems have no modes
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
