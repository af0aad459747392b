"""Matrix multiplication."""

from __future__ import annotations

from tirsched.library import cpu, programs, tensor_cores
from tirsched.schedule import Schedule

_USING = ("cpu", "wmma", "mma", "mfma")


def matmul(
    m: int, n: int, k: int, dtype: str = "float16", using: str = "wmma", *, arch: str | None = None
) -> Schedule:
    """A schedule for `C = A @ B.T`, with A of shape (m, k) and B of shape (n, k).

    Floats accumulate in float32 and C has the operands' type; int8 gives int32. `arch` matters
    only to "mfma", whose instructions differ between "gfx90a" and "gfx942".
    """
    if using not in _USING:
        raise ValueError(f"using must be one of {', '.join(map(repr, _USING))}, not {using!r}")
    sch = Schedule(programs.matmul(m, n, k, dtype))
    if using == "cpu":
        cpu.schedule_matmul(sch, m, n, k, dtype)
    else:
        tensor_cores.schedule_matmul(sch, m, n, k, dtype, using, arch)
    return sch
