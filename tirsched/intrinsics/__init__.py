"""Instructions that stand for whole loop nests: their records, matching and contracts.

`__all__` lists the public names. The others here serve the other packages.
"""

from tirsched.intrinsics.conditions import Clause as Clause
from tirsched.intrinsics.contracts import alignments as alignments
from tirsched.intrinsics.contracts import clauses as clauses
from tirsched.intrinsics.contracts import fragment_conflicts as fragment_conflicts
from tirsched.intrinsics.expansion import expand as expand
from tirsched.intrinsics.families import Family, family
from tirsched.intrinsics.layouts import lane_layout as lane_layout
from tirsched.intrinsics.matching import match as match
from tirsched.intrinsics.operands import Operand
from tirsched.intrinsics.record import Intrinsic
from tirsched.intrinsics.registry import lookup

__all__ = ["Family", "Intrinsic", "Operand", "family", "lookup"]
