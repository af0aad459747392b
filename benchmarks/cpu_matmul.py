"""library.matmul on the CPU beside NumPy's OpenBLAS, on one thread and on all.

The two take turns, and the best time of each counts, so that a busy machine affects both alike.
"""

import argparse
import os
import subprocess
import sys
import time

ROUNDS, RUNS = 12, 5
PAUSE = 0.15  # seconds for the other library's idle threads to stop spinning


def measure(size, threads):
    import numpy as np

    import tirsched

    kernel = tirsched.build(tirsched.library.matmul(size, size, size, "float32", "cpu").program)
    a, b = np.random.default_rng(0).standard_normal((2, size, size), "float32")
    c = np.empty_like(a)
    kernel(a, b, c)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float).T, atol=1e-5 * size)
    calls = {"tirsched": lambda: kernel(a, b, c), "OpenBLAS": lambda: np.matmul(a, b.T, out=c)}
    clock = time.perf_counter if threads > 1 else time.process_time
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(PAUSE if threads > 1 else 0)
            for _ in range(RUNS):
                start = clock()
                call()
                best[name] = min(best[name], clock() - start)
    rates = (
        f"{name} {t * 1e3:.2f} ms ({2e-9 * size**3 / t:.0f} GFLOP/s)" for name, t in best.items()
    )
    print(f"threads={threads}: {', '.join(rates)}: {best['OpenBLAS'] / best['tirsched']:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--threads", type=int, help="default: one, and then all")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.size, options.threads)
        return
    # Both libraries read their number of threads once, so each count gets a process.
    for threads in [options.threads] if options.threads else sorted({1, os.cpu_count()}):
        limits = dict.fromkeys(("OPENBLAS_NUM_THREADS", "TIRSCHED_NUM_THREADS"), str(threads))
        arguments = ["--measure", f"--size={options.size}", f"--threads={threads}"]
        subprocess.run([sys.executable, __file__, *arguments], env=os.environ | limits, check=True)


if __name__ == "__main__":
    main()
