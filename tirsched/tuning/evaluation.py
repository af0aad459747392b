"""The task that an executor runs for a candidate. None of the user's code runs in the worker."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tirsched.errors import ScheduleError, ToolchainError
from tirsched.tuning import machine
from tirsched.tuning.results import Outcome, Status, Trial
from tirsched.tuning.sandbox import Crashed, Raised, Sandbox, TimedOut

_SETUP_SECONDS = 300  # at least: loading and the reference are not a candidate's doing
_IDLE_SECONDS = 5
_LONGEST_MESSAGE = 4000


@dataclass(frozen=True)
class Job:
    """What all the candidates of one search share."""

    identity: str
    attempt: bytes = field(repr=False)  # pickled
    timeout: float


@dataclass(frozen=True)
class Obstacle:
    """What no candidate can get past. It is returned, to tell it from an executor's errors."""

    error: Exception


def evaluate(job: Job, parameters: dict[str, Any], measures: bool = True) -> Outcome | Obstacle:
    """Without `measures`, it stops once the candidate is scheduled."""
    outcome = Outcome(Trial(parameters, "ok"), job.timeout)
    setup_seconds = max(job.timeout, _SETUP_SECONDS)
    sandbox, is_sound, has_run = _sandboxes.take(job), False, False
    try:
        with machine.shared():
            if not sandbox:
                sandbox = _sandboxes.start(job)
                with _needed_by_all("the search could not start"):
                    sandbox.create(job.attempt, setup_seconds)
                    sandbox.call("start", timeout=setup_seconds)
            trace = sandbox.call("schedule", parameters, timeout=job.timeout)
            with _needed_by_all("there are no arguments to run the kernels on"):
                where, problem = sandbox.call("identify", timeout=setup_seconds)
            outcome = replace(outcome, machine=where, problem=problem, trace=trace)
            if measures:
                with _needed_by_all("the compiler does not load"):
                    sandbox.call("load_compiler", timeout=setup_seconds)
                sandbox.call("compile", timeout=job.timeout)
                with _needed_by_all("there is no result to check the kernels against"):
                    sandbox.call("expect", timeout=setup_seconds)
        if measures:
            has_run = True
            with machine.alone():
                seconds, mismatch = sandbox.call("measure", timeout=job.timeout)
            if mismatch:
                return _ended(outcome, "wrong", mismatch)
            outcome = replace(outcome, trial=Trial(parameters, "ok", seconds))
        is_sound = True
        return outcome
    except _Blocked as blocked:
        return Obstacle(blocked.args[0])
    except Raised as error:
        is_sound = not has_run
        if error.is_a(ScheduleError):
            return _ended(outcome, "illegal", error.text)
        return _ended(outcome, "failed", str(error))
    except Crashed as error:
        return _ended(outcome, "crashed", str(error))
    except TimedOut as error:
        return _ended(outcome, "timeout", str(error))
    finally:
        if sandbox:  # a kernel that went wrong may have spoilt memory, or the GPU's context
            _sandboxes.give_back(sandbox, is_sound)


def abandon(job: Job) -> None:
    """Stops this process's sandboxes. Those of other workers go when they have been idle."""
    _sandboxes.close_all(job)


def _ended(outcome: Outcome, status: Status, message: str) -> Outcome:
    trial = Trial(outcome.trial.parameters, status, None, message[:_LONGEST_MESSAGE].rstrip())
    return replace(outcome, trial=trial, trace="")


class _Blocked(Exception):
    pass


@contextmanager
def _needed_by_all(consequence: str) -> Iterator[None]:
    try:
        yield
    except (Raised, Crashed, TimedOut) as error:
        is_missing = isinstance(error, Raised) and error.is_a(ToolchainError)
        kind = ToolchainError if is_missing else ValueError
        raise _Blocked(kind(f"{consequence}: {error}".rstrip())) from None


class _Sandboxes:
    """Starting one takes a second or more, so a job's next candidate gets an idle one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Sandbox, str] = {}
        self._idle: dict[Sandbox, threading.Timer] = {}

    def take(self, job: Job) -> Sandbox | None:
        with self._lock:
            sandbox = next((s for s in self._idle if self._jobs[s] == job.identity), None)
            if sandbox:
                self._idle.pop(sandbox).cancel()
            return sandbox

    def start(self, job: Job) -> Sandbox:
        sandbox = Sandbox()
        with self._lock:
            self._jobs[sandbox] = job.identity
        return sandbox

    def give_back(self, sandbox: Sandbox, is_sound: bool) -> None:
        with self._lock:
            if is_sound and sandbox in self._jobs:
                timer = self._idle[sandbox] = threading.Timer(
                    _IDLE_SECONDS, self._expire, [sandbox]
                )
                timer.daemon = True
                timer.start()
            else:
                self._close(sandbox)

    def close_all(self, job: Job) -> None:
        with self._lock:
            for sandbox in [s for s, identity in self._jobs.items() if identity == job.identity]:
                self._close(sandbox)

    def _expire(self, sandbox: Sandbox) -> None:
        with self._lock:
            if sandbox in self._idle:
                self._close(sandbox)

    def _close(self, sandbox: Sandbox) -> None:
        self._jobs.pop(sandbox, None)
        if timer := self._idle.pop(sandbox, None):
            timer.cancel()
        sandbox.close()


_sandboxes = _Sandboxes()
