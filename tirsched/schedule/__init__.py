"""Handles, the trace, and the one path that rewrites, checks and commits."""

from tirsched.schedule.schedule import Schedule

__all__ = ["Schedule"]
