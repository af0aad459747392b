"""What 0.1.0's manual promises in its prose and tables, beyond what its examples run."""

import numpy as np
import pytest
from release_probes import SCAN, tiled_scan

import tirsched


def test_a_program_and_its_kernel():
    program = tirsched.parse("""
def fill(a: T.handle, x: T.float32):
    n = T.int64()
    A = T.match_buffer(a, (n,), "float32")
    for i in range(n):
        A[i] = x
""")
    assert (program.name, program.unchecked) == ("fill", False)
    assert [(p.name, p.dtype) for p in program.params] == [("A", "float32"), ("x", "float32")]
    assert [p.name for p in program.buffers] == ["A"]
    assert [(size.name, size.dtype) for size in program.sizes] == [("n", "int64")]
    kernel = tirsched.build(program, "llvm", arch=None, fast_math=True)
    assert (kernel.target.kind, kernel.target.arch, kernel.verified) == ("cpu", "native", True)
    assert "define" in kernel.source and "ret" in kernel.assembly
    assert isinstance(kernel.program, tirsched.Program) and "fill" in kernel.program.script()
    with pytest.raises(TypeError):
        kernel(np.zeros(4, "int32"), 1.0)
    with pytest.raises(ValueError):
        kernel(np.zeros(8, "float32")[::2], 1.0)


def test_views_of_loops_and_blocks():
    sch = tirsched.Schedule(tirsched.parse(SCAN))
    block = sch.get_block("B")
    i, _ = sch.get_loops(block)
    assert isinstance(block, tirsched.BlockHandle) and isinstance(i, tirsched.LoopHandle)
    assert (block.name, i.name) == ("B", "i")
    sch.annotate(i, "note", 3)
    loop, view = sch.get(i), sch.get(block)
    assert (loop.loop_var.name, loop.min, loop.extent) == ("i", 0, 8)
    assert (loop.kind, loop.thread_binding, dict(loop.annotations)) == ("serial", None, {"note": 3})
    assert (view.name_hint, len(view.iter_vars), view.init) == ("B", 2, None)
    assert (len(view.reads), len(view.writes), dict(view.annotations)) == (2, 1, {})
    assert sch.get(sch.sample_categorical([4, 8], [0.5, 0.5], decision=1)) == 8


def test_a_refusal_and_its_witness():
    with pytest.raises(tirsched.IllegalSchedule) as refusal:
        tiled_scan(2, "columns")
    witness = refusal.value.witness
    assert isinstance(refusal.value, tirsched.ScheduleError)
    assert (witness.kind, witness.buffer, witness.cell) == ("race", "B", (0, 1))
    assert [iteration["j"] for iteration in witness.iterations] == [0, 1]
    assert not witness.sizes and set(witness.lines) == {7}
    assert [(e.block, e.location.line, e.iteration["j"]) for e in witness.events] == [
        ("B", 7, 0),
        ("B", 7, 1),
    ]
    assert all(event.action and not event.thread for event in witness.events)


def test_findings_and_errors(tmp_path):
    (tmp_path / "f.py").write_text(SCAN.replace("vj + 1", "vj + 2"))
    program = tirsched.parse_file(tmp_path / "f.py", name="scan")
    (finding,) = [f for f in tirsched.check(program) if f.severity == "error"]
    assert (finding.kind, finding.witness.buffer) == ("bounds", "B")
    place = finding.location
    assert (place.file, place.line, place.column) == (str(tmp_path / "f.py"), 7, 13)
    assert "B[vi, vj + 2]" in place.text and finding.message
    with pytest.raises(tirsched.ParseError) as mistake:
        tirsched.parse(SCAN.replace("T.grid", "T.grit"))
    assert mistake.value.location.line == 4 and mistake.value.message


def test_traces_copies_and_unchecked_steps():
    sch = tirsched.Schedule(tirsched.parse(SCAN))
    _, j = sch.get_loops("B")
    copy = sch.copy()
    with pytest.warns(UserWarning), copy.unchecked():
        copy.parallel(j)
    assert copy.program.unchecked and not sch.program.unchecked
    steps = [(step.name, step.rewrites, step.unchecked) for step in copy.trace.steps]
    assert steps == [("get_loops", False, False), ("parallel", True, True)]
    tiled = tiled_scan(2, "rows")
    exec("\n".join(tiled.trace.as_python()), {"sch": sch})
    assert sch.program == tiled.program
    assert "vectorize" in str(sch.history()) and "vectorize" in str(sch.diff())
    tirsched.verify(tirsched.parse(SCAN), tirsched.from_tvm(tirsched.to_tvm(sch.program)))


def test_the_record_of_an_intrinsic():
    cores = tirsched.intrinsics.family("mma", "float16", transpose_b=True)
    assert (cores.lanes, cores.accumulator, cores.shape) == (32, "float32", (16, 16, 16))
    record = tirsched.intrinsics.lookup(cores.compute)
    assert (record.name, record.lanes, record.asynchronous) == (cores.compute, 32, False)
    assert isinstance(record.meaning, tirsched.Program) and len(record.outputs) == 1
    assert "sm_80" in record.targets and "cuda" in record.implementation
    layout = record.operands["C"].layout
    assert (layout.elements, layout(5, 1), layout.cells[5][1]) == (8, (1, 3), (1, 3))
