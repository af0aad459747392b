"""Builds the attention kernels of docs/performance.md, for `gpu_measure.py`. It needs no GPU.

python benchmarks/attention.py FOLDER [--only TEXT] [--jobs N]
"""

from functools import partial

import gpu_build

from tirsched import library

# The workload that it is compared with; batch, heads, tokens and depth; and any other options.
CASES = [
    ("attention", (4, 16, 4096, 128), {}),
    ("causal", (4, 16, 4096, 128), {"causal": True}),
    ("causal", (16, 16, 1024, 128), {"causal": True}),
    ("causal", (2, 32, 8192, 128), {"causal": True, "kv_heads": 8}),
    ("attention", (4, 32, 4096, 64), {}),
    ("windowed", (4, 16, 4096, 128), {"causal": True, "window": 1024, "softcap": 50}),
]


def kernel(workload, shape, options, dtype):
    batch, heads, tokens, depth = shape
    schedule = partial(library.attention, batch, heads, tokens, tokens, depth, dtype, **options)
    return f"{workload} {'×'.join(map(str, shape))} {dtype}", (workload, schedule)


KERNELS = dict(kernel(*case, dtype) for dtype in ("float16", "bfloat16") for case in CASES)

if __name__ == "__main__":
    gpu_build.main(KERNELS)
