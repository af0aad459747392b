"""Shares this machine among the workers of all of a user's searches.

Any number of them may compile at once, but one that measures has the machine to itself.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def shared() -> Iterator[None]:
    with ExitStack() as held:
        # Waiting measurements go first. The workers then compile together, and not one by one.
        with _lock("queue", fcntl.LOCK_EX):
            held.enter_context(_lock("machine", fcntl.LOCK_SH))
        yield


@contextmanager
def alone() -> Iterator[None]:
    with _lock("queue", fcntl.LOCK_SH), _lock("machine", fcntl.LOCK_EX):
        yield


@contextmanager
def _lock(name: str, mode: int) -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"tirsched-tune-{os.getuid()}-{name}.lock")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to any forked child
        os.close(descriptor)
