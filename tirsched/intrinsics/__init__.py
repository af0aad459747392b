"""Instructions that stand for whole loop nests: their records, matching and contracts.

Users need `Intrinsic`, `Operand`, `family` and `lookup`. The rest serves the other packages.
"""

from tirsched.intrinsics.contracts import Clause, alignments, clauses, fragment_conflicts
from tirsched.intrinsics.expansion import expand
from tirsched.intrinsics.families import Family, family
from tirsched.intrinsics.layouts import LaneLayout, lane_layout
from tirsched.intrinsics.matching import match
from tirsched.intrinsics.record import Intrinsic, Operand
from tirsched.intrinsics.registry import lookup

__all__ = [
    "Clause",
    "Family",
    "Intrinsic",
    "LaneLayout",
    "Operand",
    "alignments",
    "clauses",
    "expand",
    "family",
    "fragment_conflicts",
    "lane_layout",
    "lookup",
    "match",
]
