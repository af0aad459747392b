"""Times a new process from its start to a wmma GEMM that is scheduled, in tirsched and in TVM.

    python benchmarks/startup.py [ROUNDS]

TVM's schedule is dlight's. The two take turns, and each one's best round counts. It fails if
tirsched takes more than a tenth of TVM's time. Neither needs a GPU.
"""

import os
import subprocess
import sys
import time

TIRSCHED = """
import tirsched

sch = tirsched.library.matmul(4096, 4096, 4096, using="wmma")
assert "wmma_sync" in str(sch.trace)
"""
TVM = """
import tvm
from tvm import te
from tvm.s_tir import dlight

a, b = (te.placeholder((4096, 4096), "float16", name) for name in "AB")
k = te.reduce_axis((0, 4096), "k")
total = te.compute(
    (4096, 4096), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k)
)
c = te.compute((4096, 4096), lambda i, j: total[i, j].astype("float16"), "C")
with tvm.target.Target({"kind": "cuda", "arch": "sm_80"}) as target:
    sch = dlight.gpu.Matmul().apply(te.create_prim_func([a, b, c]), target, False)
assert "wmma_sync" in str(sch.trace)
"""


def measure(script):
    """Seconds on the clock, and on the processor, which a busy machine disturbs less."""
    start, before = time.perf_counter(), os.times()
    subprocess.run([sys.executable, "-c", script], check=True)
    after = os.times()
    spent = after.children_user + after.children_system
    return time.perf_counter() - start, spent - before.children_user - before.children_system


def main(rounds=2):
    times = [(measure(TIRSCHED), measure(TVM)) for _ in range(rounds)]
    ours, theirs = map(min, zip(*times))
    for name, (clock, processor) in {"tirsched": ours, "TVM": theirs}.items():
        print(f"{name:<9}{clock:6.2f} s ({processor:.2f} s on the processor)")
    print(f"ratio    {ours[0] / theirs[0]:6.3f}   ({ours[1] / theirs[1]:.3f})")
    return ours[0] > theirs[0] / 10


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
