"""A search's record on disk: a line of JSON for its header, and then one for each trial.

Lines are only appended, so an interruption can tear none but the last.
"""

from __future__ import annotations

import fcntl
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from tirsched.tuning import space
from tirsched.tuning.results import STATUSES, Outcome, Trial

VERSION = 1
_FORMAT = "tirsched tuning record"
_OPENING = json.dumps({"format": _FORMAT})[:-1].encode()
_LONGEST_LINE = 16 << 20


class Record:
    """Nothing is written until `resume`, so a file that is refused stays as it was."""

    def __init__(self, file: BinaryIO, name: str, target: str, arch: str | None) -> None:
        self.outcomes: dict[str, Outcome] = {}  # by the key of their parameters; the latest counts
        self._file, self._name = file, name
        self._header = {"format": _FORMAT, "version": VERSION, "target": target, "arch": arch}
        self._intact = 0  # bytes
        self._read()

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._name} {reason}. Name another record, or delete this one")

    def resume(self) -> None:
        if not any(outcome.trial.seconds for outcome in self.outcomes.values()):
            self.outcomes, self._intact = {}, 0  # nothing shows which program those were about
        self._file.truncate(self._intact)
        if not self._intact:
            self._write(self._header)

    def append(self, outcome: Outcome) -> None:
        entry = vars(outcome.trial) | vars(outcome)
        del entry["trial"]
        self._write(entry)

    def _write(self, entry: dict[str, Any]) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())

    def _read(self) -> None:
        self._file.seek(0)
        if not _OPENING.startswith(self._file.read(len(_OPENING))):
            raise ValueError(f"{self._name} is not a tuning record: name another file")
        self._file.seek(0)
        for number, line in enumerate(iter(lambda: self._file.readline(_LONGEST_LINE), b""), 1):
            if not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
                return
            try:
                entry = json.loads(line)
                if number > 1:
                    outcome = _outcome(entry)
                    self.outcomes[space.key(outcome.trial.parameters)] = outcome
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
                raise self.refusal(f"is damaged at line {number}") from None
            if number == 1:
                self._check_header(entry)
            self._intact += len(line)

    def _check_header(self, header: dict[str, Any]) -> None:
        version = header.get("version")
        if type(version) is not int or version < 1:
            raise self.refusal("is damaged at line 1")
        if version > VERSION:
            raise ValueError(
                f"{self._name} has version {version}, and this tirsched reads up to {VERSION}: "
                "upgrade tirsched, or name another record"
            )
        for field in ("target", "arch"):
            if (found := header.get(field)) != (wanted := self._header[field]):
                raise self.refusal(f"is for {field}={found!r}, not {wanted!r}")


@contextmanager
def open_record(path: str | os.PathLike[str], target: str, arch: str | None) -> Iterator[Record]:
    name = os.fspath(path)
    with open(name, "a+b") as file:
        try:
            # Unlike flock's, this lock does not live on in an executor's forked workers.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ValueError(f"another search is writing {name}") from None
        yield Record(file, name, target, arch)


def _outcome(entry: dict[str, Any]) -> Outcome:
    status, seconds = entry["status"], entry["seconds"]
    message, *texts = (entry[field] for field in ("message", "machine", "problem", "trace"))
    is_timed = 0 < seconds < math.inf if status == "ok" else seconds is None
    if not (status in STATUSES and is_timed and all(type(t) is str for t in (message, *texts))):
        raise ValueError(entry)
    parameters = {name: space.plain(value) for name, value in entry["parameters"].items()}
    return Outcome(Trial(parameters, status, seconds, message), float(entry["timeout"]), *texts)
