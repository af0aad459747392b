"""What a kernel takes, what it refuses, and what it exports."""

import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
from support.launches import EVERYWHERE, build, placed, with_alignment

from tirsched.codegen import compile_placed
from tirsched.errors import ScheduleError, ToolchainError
from tirsched.hardware.target import Target, present_cuda_arch

STENCIL = """
@T.prim_func
def stencil(a: T.handle, b: T.handle, scale: T.float32):
    m = T.int32()
    n = T.int32()
    A = T.match_buffer(a, (m + 2, n))
    B = T.match_buffer(b, (m, 2 * n))
    S = T.alloc_buffer((m, n))
    for i in T.parallel(m):
        for j in range(n):
            S[i, j] = (A[i, j] + A[i + 2, j]) * scale
    for i in T.parallel(m):
        for j in range(2 * n):
            B[i, j] = S[i, j // 2]
"""


def stencil_of(a, scale):
    return np.repeat((a[:-2] + a[2:]) * scale, 2, axis=1)


def zeros(*shape):
    return np.zeros(shape, "float32")


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.fixture
def torch():
    return pytest.importorskip("torch")  # CI installs it, and fails on this skip


@pytest.fixture(scope="module")
def stencil():
    return build(STENCIL)


@pytest.fixture(scope="module", params=EVERYWHERE)
def any_stencil(request):
    return build(STENCIL, request.param)


def test_one_kernel_serves_every_size(any_stencil):
    for m, n in [(1, 1), (5, 3), (40, 17)]:
        a, b = np.arange((m + 2) * n, dtype="float32").reshape(-1, n), zeros(m, 2 * n)
        any_stencil(read_only(a), b, 0.5)
        np.testing.assert_array_equal(b, stencil_of(a, 0.5))


def test_torch_tensors_are_used_in_place(stencil, torch):
    a, b = torch.rand(6, 3, requires_grad=True), torch.zeros(4, 6)
    stencil(a, b, np.float32(2))
    np.testing.assert_array_equal(b, stencil_of(a.detach().numpy(), 2))


def test_any_dlpack_tensor_will_do(stencil):
    class Wrapper:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    b = zeros(1, 2)
    stencil(Wrapper(np.ones((3, 1), "float32")), Wrapper(b), 1)
    assert b.tolist() == [[2, 2]]


SHARED = zeros(100)
REFUSALS = [
    ((zeros(5, 4), zeros(3, 8)), TypeError, r"takes 3 arguments \(A, B, scale\), but was given 2"),
    (([1.0], zeros(3, 8), 1), TypeError, r"argument 1 \(A\) must be a NumPy array .* not list"),
    ((zeros(5, 4), None, 1), TypeError, r"\(B\) must be a NumPy array"),
    (
        (np.zeros((5, 4)), zeros(3, 8), 1),
        TypeError,
        r"\(A\) must have dtype float32\n.* is float64",
    ),
    ((zeros(5, 4).astype(">f4"), zeros(3, 8), 1), TypeError, r"\(A\) must have dtype float32"),
    ((zeros(5, 4).astype(object), zeros(3, 8), 1), TypeError, r"\(A\) must .*float32"),
    ((zeros(5, 4).astype(ml_dtypes.bfloat16), zeros(3, 8), 1), TypeError, r"\(A\) .* not bfloat16"),
    ((zeros(20), zeros(3, 8), 1), ValueError, r"\(A\) must have shape \(m \+ 2, n\), .* rank 2"),
    ((zeros(6, 4), zeros(3, 8), 1), ValueError, r"\(A\) must have shape .* m comes from .*\(B\)"),
    ((zeros(5, 4), zeros(3, 9), 1), ValueError, r"\(B\) must have shape \(m, 2 \* n\)"),
    (
        (zeros(4, 5).T, zeros(3, 8), 1),
        ValueError,
        r"\(A\) must be contiguous.*\n.*strides \(1, 5\)",
    ),
    ((zeros(5, 4)[::-1], zeros(3, 8), 1), ValueError, r"\(A\) must be contiguous"),
    ((np.broadcast_to(zeros(4), (5, 4)), zeros(3, 8), 1), ValueError, r"\(A\) must be contiguous"),
    ((zeros(5, 4), read_only(zeros(3, 8)), 1), ValueError, r"\(B\) is written, .* read-only"),
    (
        (SHARED[:20].reshape(5, 4), SHARED[19:43].reshape(3, 8), 1),
        ValueError,
        r"\(B\) is written, but overlaps argument 1 \(A\)",
    ),
    ((zeros(5, 4), zeros(3, 8), "1"), TypeError, r"\(scale\) must be a number"),
    ((zeros(5, 4), zeros(3, 8), None), TypeError, r"\(scale\) must be a number"),
]


@pytest.mark.parametrize(("args", "error", "message"), REFUSALS)
def test_a_refusal_names_the_argument_and_the_cause(any_stencil, args, error, message):
    with pytest.raises(error, match=message):
        any_stencil(*args)


def test_tensors_without_plain_memory_are_refused(stencil, torch):
    for tensor in (torch.zeros(5, 4, device="meta"), torch.zeros(5, 4).to_sparse()):
        with pytest.raises(ValueError, match=r"argument 1 \(A\)"):
            stencil(tensor, zeros(3, 8), 1)


def test_a_gpu_kernel_copies_no_torch_tensor(torch):
    kernel = build(STENCIL, "cuda on the host")
    for b in (zeros(3, 8), torch.zeros(3, 8)):
        with pytest.raises(ValueError, match=r"\(A\) must be on a cuda device"):
            kernel(torch.zeros(5, 4), b, 1)


def test_neighbouring_arrays_do_not_overlap(stencil):
    memory = np.ones(44, "float32")
    stencil(memory[:20].reshape(5, 4), memory[20:].reshape(3, 8), 1)
    assert memory.tolist() == [1] * 20 + [2] * 24


def test_inputs_may_be_one_array_and_alignment_is_demanded(torch):
    text = """
@T.prim_func
def add(A: T.Buffer((4,)), B: T.Buffer((4,)), C: T.Buffer((4,))):
    for i in T.vectorized(4):
        C[i] = A[i] + B[i]
"""
    kernel, memory = build(with_alignment(placed(text), 16)), torch.ones(16)
    kernel(memory[:4], memory[:4], memory[4:8])
    assert memory[4:8].tolist() == [2] * 4
    with pytest.raises(ValueError, match=r"\(C\) is misaligned.* 16 bytes"):
        kernel(memory[:4], memory[:4], memory[5:9])


def test_a_size_of_zero_is_fine_only_if_nothing_is_written(any_stencil):
    any_stencil(zeros(2, 4), zeros(0, 8), 1)
    any_stencil(zeros(5, 0), zeros(3, 0), 1)
    total = build("""
@T.prim_func
def total(a: T.handle, B: T.Buffer((), "float32")):
    n = T.int32()
    A = T.match_buffer(a, (n + 1,))
    B[()] = A[n]
""")
    result = zeros()
    total(np.array([1, 2], "float32"), result)
    assert result == 2
    with pytest.raises(ValueError, match=r"\(A\) makes the size n 0, but an output is not empty"):
        total(zeros(1), result)
    with pytest.raises(ValueError, match=r"\(A\) is too small for the shape \(n \+ 1,\)"):
        total(zeros(0), result)
    with pytest.raises(ValueError, match="too large for int32"):
        total(np.broadcast_to(zeros(1), (2**31 + 1,)), result)


def test_sizes_that_the_shapes_leave_open_are_refused():
    text = """
@T.prim_func
def flat(a: T.handle):
    m = T.int32()
    n = T.int32()
    A = T.match_buffer(a, (m * n,))
    A[0] = T.float32(m)
"""
    with pytest.raises(ScheduleError, match="do not determine the size m"):
        build(text)
    kernel, array = build(text.replace("):\n    m = T.int32()", ", m: T.int32):")), zeros(12)
    kernel(array, 3)
    assert array[0] == 3
    with pytest.raises(ValueError, match=r"\(A\) must have shape \(m \* n,\)"):
        kernel(array, 5)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_declared_strides(where):
    text = """
@T.prim_func
def double(a: T.handle):
    row = T.int32()
    column = T.int32()
    A = T.match_buffer(a, (3, 3), strides=(row, column))
    for i, j in T.grid(3, 3):
        A[i, j] *= 2.0
"""
    kernel, array = build(text, where), np.ones((3, 5), "float32")
    kernel(array[:, ::2])
    kernel(array[:, :3].T)
    assert array.tolist() == [[4, 2, 4, 1, 2]] * 3
    with pytest.raises(ValueError, match="its strides make its elements overlap"):
        kernel(np.lib.stride_tricks.as_strided(array, (3, 3), (8, 4)))
    with pytest.raises(ValueError, match="must have positive strides"):
        kernel(array[::-1, :3])


@pytest.mark.parametrize("where", EVERYWHERE)
def test_scalars_of_every_kind(where):
    text = """
@T.prim_func
def f(A: T.Buffer((5,), "float64"), a: T.int8, b: T.uint64, c: T.bool, d: T.bfloat16, e: T.float64):
    for _ in range(1):
        A[0] = T.float64(a)
        A[1] = T.float64(b)
        A[2] = T.float64(c)
        A[3] = T.float64(d)
        A[4] = e
"""
    kernel, array = build(text, where), np.zeros(5)
    kernel(array, np.int64(-128), 2**64 - 1, np.True_, 257, 0.1)
    assert array.tolist() == [-128, 2.0**64, 1, 256, 0.1]
    with pytest.raises(ValueError, match=r"\(a\) does not fit in int8"):
        kernel(array, 128, 0, False, 0, 0)
    with pytest.raises(TypeError, match=r"\(b\) must be an integer, not 1.5"):
        kernel(array, 0, 1.5, False, 0, 0)


def test_a_kernel_describes_itself(stencil):
    signature = "stencil(A: float32[m + 2, n], B: float32[m, 2 * n], scale: float32)"
    assert repr(stencil) == f"<Kernel {signature} for cpu, verified>"
    assert "unverified" in repr(compile_placed(stencil.program, stencil.target, verified=False))
    assert "define" in stencil.source
    assert "__tvm_ffi_main:" in stencil.assembly


def test_an_unknown_processor_is_refused(stencil):
    with pytest.raises(ValueError, match="no .* processor called 'z80'"):
        compile_placed(stencil.program, Target("cpu", "z80"))


def run_python(code, *args, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_an_export_runs_with_tvm_ffi_alone(stencil, tmp_path):
    stencil.export(tmp_path / "stencil.so")
    code = """
    import os, sys
    sys.modules["tvm"] = sys.modules["torch"] = None
    import numpy as np, tvm_ffi

    library = tvm_ffi.load_module(sys.argv[1])
    a, b = np.ones((52, 9), "float32"), np.zeros((50, 18), "float32")
    before = len(os.listdir("/proc/self/task"))
    library["main"](a, b, 3)
    print(b.min(), b.max(), len(os.listdir("/proc/self/task")) - before, flush=True)
    if not os.fork():
        library["stencil"](a, b, 0.5)
        print(b.min(), b.max(), flush=True)
        os._exit(0)
    os.wait()
    for args in [(a, b), (a, b[:-1], 1), (b.reshape(-1)[:468].reshape(52, 9), b, 1), (a, b, "x")]:
        try:
            library["main"](*args)
        except (TypeError, ValueError) as error:
            print(error)
    """
    assert run_python(code, tmp_path / "stencil.so", TIRSCHED_NUM_THREADS="3") == [
        "6.0 6.0 2",
        "1.0 1.0",
        "stencil takes 3 arguments (A, B, scale)",
        "argument 1 (A) must have shape (m + 2, n), where the size m comes from argument 2 (B)",
        "argument 2 (B) is written, but overlaps argument 1 (A) in memory",
        "argument 3 (scale) must be a number",
    ]


def test_threads_in_this_process_follow_the_environment_and_survive_a_fork():
    code = """
    import os, sys
    sys.modules["torch"] = None
    import numpy as np
    import tirsched

    kernel = tirsched.build(tirsched.parse(sys.argv[1]))
    a, b = np.ones((52, 9), "float32"), np.zeros((50, 18), "float32")
    before = len(os.listdir("/proc/self/task"))
    kernel(a, b, 1)
    print(len(os.listdir("/proc/self/task")) - before, flush=True)
    if not os.fork():
        kernel(a, b, 2)
        print(b.min(), flush=True)
        os._exit(0)
    os.wait()
    """
    assert run_python(code, STENCIL, TIRSCHED_NUM_THREADS="4") == ["3", "4.0"]


def test_a_cuda_export_loads_anywhere(tmp_path):
    build(STENCIL, "cuda").export(tmp_path / "stencil.so")
    code = """
    import sys
    sys.modules["tvm"] = None
    if sys.argv[2] == "None":
        sys.modules["torch"] = None
    import numpy as np, tvm_ffi

    main = tvm_ffi.load_module(sys.argv[1])["main"]
    try:
        main(np.ones((5, 4), "float32"), np.zeros((3, 8), "float32"), 1)
    except ValueError as error:
        print(error)
    if sys.argv[2] != "None":
        import torch

        a, b = torch.ones(5, 4, device="cuda"), torch.zeros(3, 8, device="cuda")
        main(a, b, 3)
        assert (b == 6).all()
    """
    output = run_python(code, tmp_path / "stencil.so", present_cuda_arch())
    assert output == ["argument 1 (A) must be on a cuda device"]


def test_a_failed_export_leaves_the_old_file(stencil, tmp_path, monkeypatch):
    path = tmp_path / "stencil.so"
    path.write_text("old")
    monkeypatch.setenv("CC", "false")
    with pytest.raises(ToolchainError, match="false failed"):
        stencil.export(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("stencil.so", "old")]
    with pytest.raises(FileNotFoundError, match="does not exist"):
        stencil.export(tmp_path / "absent" / "stencil.so")
