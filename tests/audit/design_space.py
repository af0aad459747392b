"""Workloads from topi, and what MetaSchedule makes of them for a CPU."""

import sys
from contextlib import contextmanager
from types import ModuleType

import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule


def _tensor(*shape):
    return te.placeholder(shape, "float32")


def _matmul(m, n, k):
    a, b = _tensor(m, k), _tensor(k, n)
    return a, b, topi.nn.matmul(a, b)


def _dense(m, n, k):
    a, b, bias = _tensor(m, k), _tensor(n, k), _tensor(n)
    return a, b, bias, topi.nn.relu(topi.nn.dense(a, b, bias))


def _batched(batch, m, n, k):
    a, b = _tensor(batch, m, k), _tensor(batch, n, k)
    return a, b, topi.nn.batch_matmul(a, b)


def _gemv(n, k):
    a, b = _tensor(1, k), _tensor(n, k)
    return a, b, topi.nn.dense(a, b)


def _conv2d(channels, filters, height, width, stride):
    image, weights = _tensor(1, channels, height, width), _tensor(filters, channels, 3, 3)
    return image, weights, topi.nn.conv2d_nchw(image, weights, stride, 1, 1)


def _layer_norm(m, n):
    a, gamma, beta = _tensor(m, n), _tensor(n), _tensor(n)
    return a, gamma, beta, topi.nn.layer_norm(a, gamma, beta, [1])


def _unary(operator):
    def workload(*shape):
        a = _tensor(*shape)
        return a, operator(a)

    return workload


def _pool(kind):
    return _unary(lambda a: topi.nn.pool2d(a, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind))


# Each with a small uneven size and a realistic one.
WORKLOADS = {
    "matmul": (_matmul, (6, 15, 14), (1024, 1024, 1024)),
    "dense": (_dense, (6, 15, 14), (128, 3072, 768)),
    "batched": (_batched, (3, 6, 10, 7), (12, 128, 128, 64)),
    "gemv": (_gemv, (15, 14), (4096, 4096)),
    "conv2d": (_conv2d, (3, 6, 7, 10, 2), (64, 64, 56, 56, 1)),
    "softmax": (_unary(topi.nn.softmax), (6, 15), (256, 1024)),
    "row_sum": (_unary(lambda a: topi.sum(a, axis=1)), (6, 15), (256, 4096)),
    "transpose": (_unary(topi.transpose), (6, 15), (1024, 768)),
    "max_pool": (_pool("max"), (1, 3, 7, 10), (1, 64, 112, 112)),
    "avg_pool": (_pool("avg"), (1, 3, 7, 10), (1, 64, 112, 112)),
    "layer_norm": (_layer_norm, (6, 15), (128, 768)),
}


def workload(name, realistic):
    build, *sizes = WORKLOADS[name]
    return te.create_prim_func(list(build(*sizes[realistic])))


@contextmanager
def _without_tensor_intrinsics():
    """A TuneContext imports them all, which takes half a minute. Plain LLVM uses none."""
    name = "tvm.s_tir.tensor_intrin"
    stand_in = ModuleType(name)
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        if sys.modules[name] is stand_in:
            del sys.modules[name]


def scheduled(function, seed):
    """Every sketch, both as generated and after MetaSchedule's own post-processing."""
    with _without_tensor_intrinsics():
        context = meta_schedule.TuneContext(
            tvm.IRModule({"main": function}),
            target=tvm.target.Target({"kind": "llvm", "num-cores": 8}),
            space_generator="post-order-apply",
            rand_state=seed + 1,
            num_threads=1,
        )
    for sketch in context.generate_design_space():
        yield sketch.mod["main"]
        sketch.enter_postproc()
        if all(step.apply(sketch) for step in context.space_generator.postprocs):
            yield sketch.mod["main"]
