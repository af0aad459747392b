"""Checks and times the kernels that `gpu_build.py` made. It needs only torch and tvm-ffi.

    python benchmarks/gpu_measure.py FOLDER [--once]

Each kernel takes turns with its peer. A turn replays a CUDA graph of calls that cycle through more
random inputs than the L2 cache holds, after a rest that keeps the card off its power limit.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import tvm_ffi

ROUNDS, REST_S = 15, 0.03
CYCLED_BYTES = 200 * 2**20
TOLERANCE = 1e-3  # of the error's norm, relative to that of a float64 reference


def conv2d(x, w):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)


def gelu(a, b, bias):
    return F.gelu(F.linear(a, b, bias))


def layernorm(x, gamma, beta):
    return F.layer_norm(x, x.shape[-1:], gamma, beta)


def copy(x, *rest):
    rest[-1].copy_(x)


# What is computed, the peer's name, and the peer, which is given the output too.
WORKLOADS = {
    "matmul": (lambda a, b: a @ b.T, "cuBLAS", lambda a, b, c: torch.matmul(a, b.T, out=c)),
    "gelu": (gelu, "torch gelu(linear())", lambda *args: gelu(*args[:-1])),
    "conv2d": (conv2d, "cuDNN", lambda x, w, _: conv2d(x, w)),
    "softmax": (lambda x: x.softmax(1), "a copy", copy),
    "layernorm": (layernorm, "a copy", copy),
}


def captured(function, inputs):
    function(*inputs[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in inputs:
            function(*arguments)
    return graph


def microseconds(graph):
    time.sleep(REST_S)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(300_000)  # the launch then costs the measurement nothing
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1000


def measure(folder, entries, once):
    """Kernels of one workload and shape."""
    reference, peer_name, peer = WORKLOADS[entries[0]["workload"]]

    def fresh():
        return [torch.randn(s, device="cuda", dtype=torch.float16) for s in entries[0]["shapes"]]

    first = fresh()
    expected = reference(*(tensor.double() for tensor in first[:-1]))
    kernels = [tvm_ffi.load_module(str(folder / entry["library"]))["main"] for entry in entries]
    for entry, kernel in zip(entries, kernels):
        first[-1].fill_(float("nan"))
        kernel(*first)
        entry["error"] = ((first[-1].double() - expected).norm() / expected.norm()).item()
    if once:
        return
    count = max(4, -(-CYCLED_BYTES // sum(tensor.nbytes for tensor in first)))
    inputs = [first, *(fresh() for _ in range(count - 1))]
    graphs = [captured(function, inputs) for function in (peer, *kernels)]
    rounds = [[microseconds(graph) / count for graph in graphs] for _ in range(ROUNDS + 1)]
    peer_us, *times = map(statistics.median, zip(*rounds[1:]))
    for entry, us in zip(entries, times):
        entry.update(us=us, peer=peer_name, peer_us=peer_us, ratio=peer_us / us)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--once", action="store_true", help="only check, as under a sanitizer")
    parser.add_argument("--only", default="", help="take the kernels whose names hold this")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    entries = json.loads((options.folder / "kernels.json").read_text())
    entries = [entry for entry in entries if options.only in entry["name"]]
    groups = {}
    for entry in entries:
        groups.setdefault((entry["workload"], str(entry["shapes"])), []).append(entry)
    print(card := torch.cuda.get_device_name())
    for group in groups.values():
        measure(options.folder, group, options.once)
        for entry in group:
            timing = "" if options.once else "{us:8.1f} µs  {ratio:.3f}× {peer}".format(**entry)
            print(f"{entry['name']:44} error {entry['error']:.1e} {timing}", flush=True)
    if not options.once:
        results = {"card": card, "torch": torch.__version__, "kernels": entries}
        (options.folder / "results.json").write_text(json.dumps(results, indent=1))
    raise SystemExit(not all(entry["error"] < TOLERANCE for entry in entries))


if __name__ == "__main__":
    main()
