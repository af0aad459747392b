"""Handles, the trace, and the one path that rewrites, checks and commits."""

from tirsched.schedule.handles import BlockHandle, LoopHandle
from tirsched.schedule.schedule import Schedule
from tirsched.schedule.trace import Trace

__all__ = ["BlockHandle", "LoopHandle", "Schedule", "Trace"]
