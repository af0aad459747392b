"""Instructions that stand for whole loop nests: the built-in ones, and your own."""

from tirsched.hardware.families import Family, family
from tirsched.hardware.operands import Operand
from tirsched.hardware.record import Intrinsic
from tirsched.hardware.registry import lookup

__all__ = ["Family", "Intrinsic", "Operand", "family", "lookup"]
