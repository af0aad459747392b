"""An object in a process of its own, whose crash or hang costs only that process.

It is a plain subprocess, since the workers of many executors may not use `multiprocessing`.
"""

from __future__ import annotations

import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

_GRACE_SECONDS = 5
_SERVE = "from tirsched.tuning.sandbox import serve; serve()"


class Crashed(Exception):
    pass


class TimedOut(Exception):
    pass


class Raised(Exception):
    """What was raised in the sandbox, as text: the exception itself might not unpickle."""

    def __init__(self, kinds: list[str], text: str, details: str) -> None:
        super().__init__(f"{kinds[0]}: {text}\n{details}")
        self.kinds, self.text = kinds, text

    def is_a(self, kind: type[BaseException]) -> bool:
        return kind.__name__ in self.kinds


class Sandbox:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._closing = threading.Lock()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so that its compilers can be stopped with it
            )

    def create(self, pickled: bytes, timeout: float) -> None:
        """Unpickles the object whose methods `call` calls."""
        self.call("", pickled, timeout=timeout)

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        try:
            self._connection.send((method, args, timeout))
            if not self._connection.poll(timeout):
                self.close()
                raise TimedOut(f"stopped after {timeout:g} s")
            failure, result = self._connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
            self.close()
            raise Crashed(_obituary(self._process.returncode)) from None
        if failure:
            raise Raised(*failure)
        return result

    def close(self) -> None:
        """Any thread may do this, and a call that is under way then raises `Crashed`."""
        with self._closing:
            if self._process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()


def serve() -> None:
    connection, served = Connection(int(sys.argv[1])), None
    os.set_inheritable(connection.fileno(), False)
    with suppress(EOFError, OSError):
        while True:
            method, args, timeout = connection.recv()
            signal.alarm(math.ceil(timeout) + _GRACE_SECONDS)  # in case the parent is gone by then
            failure = result = None
            try:
                if method:
                    result = getattr(served, method)(*args)
                else:
                    served = pickle.loads(*args)
            except BaseException as error:
                kinds = [kind.__name__ for kind in type(error).__mro__]
                failure = kinds, str(error), "".join(traceback.format_tb(error.__traceback__)[1:])
            signal.alarm(0)
            sys.stdout.flush()
            connection.send((failure, result))


def _obituary(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code}"
    return f"its process was killed by signal {-code} ({signal.strsignal(-code)})"
