"""Replays all of MetaSchedule's CPU sketches, or all of dlight's small GPU schedules.

    PYTHONPATH=tests python tests/conformance/sweep.py cpu            # about a quarter of an hour
    PYTHONPATH=tests python tests/conformance/sweep.py gpu softmax    # needs no GPU

It fails on a wrong result or a crash, and on a refusal for any workload but argmax.
"""

import argparse
import sys
import warnings
from collections import Counter
from functools import partial
from itertools import product

from support import replay, topi

import tirsched

SEEDS = range(5)
# dlight uses tensor cores only where every extent is above 64.
FOR_TENSOR_CORES = {
    **dict.fromkeys(("matmul", "dense", "widened"), (70, 90, 100)),
    "batched": (2, 70, 66, 72),
    "conv2d": (8, 66, 8, 9, 1),
}


def cpu(name):
    for realistic in False, True:
        function = topi.workload(name, realistic)
        arrays = replay.inputs_and_results(function)
        for seed in SEEDS:
            for number, sketch in enumerate(topi.sketches(function, seed)):
                test = partial(replay.assert_right_on_cpu, function, replay.trace_text(sketch))
                yield f"{realistic=} {seed=} sketch {number}", partial(test, *arrays)


def gpu(name):
    forms = [(topi.WORKLOADS[name][1], dtype) for dtype in ("float32", "float16")]
    forms += [(FOR_TENSOR_CORES[name], "float16")] if name in FOR_TENSOR_CORES else []
    for (sizes, dtype), rule in product(forms, topi.RULES):
        function = topi.sized(name, sizes, dtype)
        if schedule := topi.dlight_schedule(function, rule):
            text = replay.trace_text(schedule)
            test = partial(replay.assert_right_on_simulated_gpu, function, text)
            yield f"{sizes} {dtype} {rule}", test


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("machine", choices=("cpu", "gpu"))
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(topi.WORKLOADS)}")
    options, failures = parser.parse_args(), 0
    warnings.filterwarnings("ignore", "the annotation 'meta_schedule")
    for name in options.workloads or topi.WORKLOADS:
        outcomes = Counter()
        for label, test in {"cpu": cpu, "gpu": gpu}[options.machine](name):
            try:
                test()
                outcomes["right"] += 1
            except Exception as error:
                is_known = name == "argmax" and isinstance(error, tirsched.ScheduleError)
                outcomes["refused" if is_known else "failed"] += 1
                if not is_known:
                    print(f"{name} {label}: {type(error).__name__}: {error}")
        print(name, dict(outcomes), flush=True)
        failures += outcomes["failed"]
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
