"""The `tirsched` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from tirsched.cli.options import parser
from tirsched.cli.report import Report

__all__ = ["main"]

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    report = Report(as_json="--json" in arguments)
    try:
        with report.catching():
            options = parser().parse_args(arguments)
            options.command(options, report)
        return report.finish()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more on the way out, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
