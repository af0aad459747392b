"""Tells, in the user's words, why a proof failed. Nothing here can make a refusal an acceptance."""

from tirsched.diagnostics.verdicts import decisive, explained, step_fault

__all__ = ["decisive", "explained", "step_fault"]
