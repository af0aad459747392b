"""Simulates random programs that compute on fragments, and compares each result with NumPy's.

    python benchmarks/fuzz_fragments.py                       # 200 programs
    python benchmarks/fuzz_fragments.py --first 17 --count 1  # one seed, with its program

It fails on a wrong result, and on any exception other than a refusal.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.fragment_programs import RandomProgram

import tirsched


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    args = parser.parse_args()
    refused = 0
    for seed in range(args.first, args.first + args.count):
        case = RandomProgram(seed)
        program = case.scheduled()
        if args.count == 1:
            print(program)
        try:
            placed = tirsched.lower(program, case.target, arch=case.arch)
            case.check(partial(tirsched.simulate, placed))
        except tirsched.ScheduleError as refusal:
            refused += 1
            print(f"seed {seed} is refused: {str(refusal).splitlines()[0]}", flush=True)
        except Exception:
            print(f"seed {seed} fails")
            raise
    print(f"{args.count - refused} right, {refused} refused")


if __name__ == "__main__":
    main()
