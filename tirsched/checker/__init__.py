"""Proves that a program computes what its reference does, or finds where the proof fails.

This is translation validation: rewrites and passes propose programs, and only this package decides.
"""

from tirsched.checker.faults import Fault
from tirsched.checker.naming import with_reference
from tirsched.checker.programs import introduced_faults, program_faults

__all__ = ["Fault", "introduced_faults", "program_faults", "with_reference"]
