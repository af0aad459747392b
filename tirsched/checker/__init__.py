"""Proves that a program computes what its reference does, or finds where it does not.

This package, `analysis` and `polyhedra` are the trusted core.
"""

from tirsched.checker.faults import Fault
from tirsched.checker.naming import with_reference
from tirsched.checker.steps import introduced_fault, program_faults

__all__ = ["Fault", "introduced_fault", "program_faults", "with_reference"]
