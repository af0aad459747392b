"""Runs `library.attention` with random sizes and options, beside NumPy in float64.

    python benchmarks/fuzz_attention.py [--first N] [--count N] [--jobs N]

It needs an H100. Kernels for mfma are only built.
"""

import argparse
import multiprocessing
import os
import random
import sys
from functools import partial
from pathlib import Path

import tirsched

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "library"))
from test_attention import TARGETS, check, scheduled


def draw(seed):
    rng = random.Random(seed)

    def length():
        return rng.choice([rng.randint(1, 70), rng.randint(1, 700), 64 * rng.randint(1, 8)])

    queries = length() + 2048 * (rng.random() < 0.1)
    keys = rng.choice([queries, length(), queries + length()])
    group, key_heads = rng.choice([1, 1, 2, 4]), rng.choice([1, 3, 1 + 8000 // (queries + keys)])
    key_heads = min(key_heads, 80)
    options = {"kv_heads": key_heads, "causal": rng.random() < 0.6}
    extras = {"window": length(), "softcap": rng.choice([2, 30]), "scale": rng.choice([0.2, -0.1])}
    options |= {name: value for name, value in extras.items() if rng.random() < 0.3}
    sizes = rng.choice([1, 2]), group * key_heads, queries, keys, rng.choice([64, 128, 256])
    using = rng.choice(["wgmma", "wgmma", "wgmma", "mma", "mma", "mfma"])
    return sizes, rng.choice(["float16", "bfloat16"]), using, options


def failure(seed):
    _, _, using, options = case = draw(seed)
    try:
        program, (target, arch) = scheduled(*case), TARGETS[using]
        if target == "rocm":
            tirsched.build(program, target, arch=arch)
        else:
            check(program, tirsched.build(program, target), options)
    except Exception as error:
        return f"{seed} {case}: {type(error).__name__} {' '.join(str(error).split())[:300]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options, failed, say = parser.parse_args(), 0, partial(print, flush=True)
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        seeds = range(options.first, options.first + options.count)
        for done, found in enumerate(pool.imap_unordered(failure, seeds), 1):
            failed += bool(found)
            if found or done % 20 == 0 or done == options.count:
                say(found or "", f"[{done} done, {failed} failed]")
    raise SystemExit(failed > 0)


if __name__ == "__main__":
    main()
