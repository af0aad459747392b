"""Searches a schedule function's parameters for the fastest kernel.

`search` hands the candidates of a `space` to an executor, and keeps the `record`. On each worker,
`evaluation` takes turns on the `machine`, and has a `sandbox` process make the `attempt`.
"""

from tirsched.tuning.results import Trial, Tuning
from tirsched.tuning.search import tune

__all__ = ["Trial", "Tuning", "tune"]
