"""What a command found, as text or JSON, and the exit code that sums it up."""

from __future__ import annotations

import json
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, TextIO

from tirsched.display.text import printable
from tirsched.errors import (
    Finding,
    IllegalSchedule,
    ParseError,
    ScheduleError,
    SimulationError,
    ToolchainError,
    Undecided,
)
from tirsched.ir import Location

JSON_VERSION = 1
# Of several outcomes, the last in this order is the command's. A crash must not look refuted,
# which Python's own code for it would.
EXIT_CODES = {
    "ok": 0,
    "undecided": 3,
    "refuted": 1,
    "missing-tool": 4,
    "bad-input": 2,
    "internal-error": 70,
}


class BadInput(Exception):
    """An option or a file that cannot be used."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.location = location


class Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.status = "ok"
        self.facts: dict[str, Any] = {}  # what only the JSON form shows
        self.file: str | None = None  # what a diagnostic without a location is about
        self.blamed: Location | None = None  # the line of a script that raised
        self._diagnostics: list[dict[str, Any]] = []

    def say(self, text: str = "") -> None:
        if not self.as_json:
            _write(text, sys.stdout)

    def conclude(self, status: str) -> None:
        self.status = max(self.status, status, key=list(EXIT_CODES).index)

    def add(self, finding: Finding, status: str = "ok") -> None:
        self.conclude(status)
        place = finding.location
        self._diagnostics.append(
            {
                "file": place.file if place else self.file,
                "line": place and place.line,
                "column": place and place.column,
                "severity": finding.severity,
                "kind": finding.kind,
                "message": finding.message,
                "witness": finding.witness and asdict(finding.witness, dict_factory=_stable),
            }
        )
        if not self.as_json:
            prefix = "" if place else f"{self.file or 'tirsched'}: "
            _write(f"{prefix}{finding}", sys.stderr)

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Turns warnings, and whatever is raised, into diagnostics."""

        def show(message: Warning | str, *_: Any) -> None:
            self.add(Finding("warning", "warning", str(message)))

        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = show  # type: ignore[assignment]
            try:
                yield
            except BrokenPipeError:
                raise
            except Exception as error:
                finding, status = _diagnosis(error)
                self.add(replace(finding, location=self.blamed or finding.location), status)
                self.blamed = None

    def finish(self) -> int:
        if self.as_json:
            summary = {"version": JSON_VERSION, "status": self.status}
            print(json.dumps({**summary, "diagnostics": self._diagnostics, **self.facts}))
        sys.stdout.flush()
        return EXIT_CODES[self.status]


def _diagnosis(error: Exception) -> tuple[Finding, str]:
    message = str(error)
    match error:
        case IllegalSchedule(witness=witness) | SimulationError(witness=witness):
            places = (event.location for event in (witness.events if witness else ()))
            kind, place = witness.kind if witness else "illegal", next(filter(None, places), None)
            return Finding("error", kind, message, place, witness), "refuted"
        case Undecided():
            return Finding("undecided", "undecided", message), "undecided"
        case ScheduleError():
            return Finding("error", "placement", message), "refuted"
        case ParseError(location=place):
            quoted = f"\n  {place.text}" if place and place.text else ""
            return Finding("error", "syntax", error.message + quoted, place), "bad-input"
        case BadInput():
            return Finding("error", "input", message, error.location), "bad-input"
        case OSError():
            return Finding("error", "input", error.strerror or message), "bad-input"
        case MemoryError():
            return Finding("error", "input", message or "out of memory"), "bad-input"
        case ToolchainError():
            return Finding("error", "toolchain", message), "missing-tool"
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Finding("error", "internal", f"this is a bug in tirsched\n{trace}"), "internal-error"


def _stable(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A witness's fields, less those that are only there to draw it."""
    return {name: value for name, value in fields if name != "ranges"}


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()
