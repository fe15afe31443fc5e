"""Letting one process make an entry while the others wait for it. A lock only saves work, so it never fails."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from tiledsl.cache import store

_PATIENCE_SECONDS = 300
"""After which the holder is taken to be stopped or stuck."""
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def making(key: str) -> Iterator[None]:
    """Wait while another process is making the entry for `key`. Inside, read it again, and write it if it is missing.

    This is a POSIX lock: it ends with its process, no child inherits it, and it does not keep threads apart.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            store.prepare()
            path = store.path_of(store.LOCK, key)
            file = held.enter_context(path.open("ab"))
            if _acquire(file.fileno(), path):
                held.callback(_remove, path)
            else:
                file.close()
        yield


def _acquire(descriptor: int, path: Path) -> bool:
    """Whether the file is now ours to remove.

    A holder that finishes removes it, and then all who waited go on at once, even if nothing was stored. A holder that
    dies leaves it, and one of them takes its place.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as fault:
            if fault.errno not in (errno.EACCES, errno.EAGAIN):
                return True  # The file system has no locks.
            time.sleep(_POLL_SECONDS)
        else:
            with contextlib.suppress(OSError):
                return os.path.samestat(os.fstat(descriptor), path.stat())
            return False
    return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
