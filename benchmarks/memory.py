"""The resident memory of one process as it makes, proves and places many different schedules.

python benchmarks/memory.py [SCHEDULES]
"""

from __future__ import annotations

import argparse
import os
import random
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.schedules import placed_or_none, random_schedule

from tirsched import library

REPORTS = 12


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def schedule(seed):
    """A library kernel of random sizes, or a random schedule of a random program."""
    rng = random.Random(seed)
    m, n, k = (8 * rng.randint(8, 512) for _ in range(3))
    match seed % 6:
        case 0:
            return library.matmul(m, n, k, using=rng.choice(["wmma", "mma", "wgmma"]))
        case 1:
            return library.matmul(m, n, k, "float32", "cpu")
        case 2:
            return rng.choice([library.softmax, library.layernorm])(m, n)
    return random_schedule(rng, symbolic=rng.random() < 0.3, steps=8)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("schedules", type=int, nargs="?", default=600)
    count = parser.parse_args().schedules
    warnings.simplefilter("ignore")  # random steps drop annotations
    print(f"{'schedules':>9}{'MB':>7}{'seconds':>9}\n{0:9}{resident_megabytes():7.0f}")
    for done in range(1, count + 1):
        placed_or_none(schedule(done).program)
        if done % max(1, count // REPORTS) == 0:
            print(f"{done:9}{resident_megabytes():7.0f}{time.process_time():9.0f}", flush=True)


if __name__ == "__main__":
    main()
