"""What happens to a schedule in a long session: repeated cells, interrupts, copies and limits."""

import contextlib
import copy
import inspect
import pickle
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import tirsched

RELAX = """
@T.prim_func
def relax(A: T.Buffer((9, 9))):
    for i, j in T.grid(8, 8):
        with T.block("A"):
            vi, vj = T.axis.remap("SS", [i, j])
            A[vi + 1, vj] = A[vi, vj + 1] + 1.0
"""
SPLIT = 'i, j = sch.get_loops("A")\nj0, j1 = sch.split(j, [None, 4])'


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs a cell, and returns what it raised."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell = InteractiveShell.instance()

    def run(text):
        return shell.run_cell(text, store_history=True).error_in_exec

    assert not run(f"import tirsched\nfrom tirsched import script as T\n{RELAX}")
    assert not run("sch = tirsched.Schedule(relax)")
    run.sch = shell.user_ns["sch"]
    yield run
    InteractiveShell.clear_instance()


def test_a_raised_refusal_is_drawn_once_with_only_the_users_frames(cell, capsys):
    error = cell('i, j = sch.get_loops("A")\nsch.reorder(j, i)')
    assert isinstance(error, tirsched.IllegalSchedule)
    shown = capsys.readouterr().out
    assert shown.count(str(error.witness)) == 1
    assert "line 2:  sch.reorder(j, i)" in shown
    assert "In[1]:9   A[vi + 1, vj]" in shown
    assert "history.py" not in shown


@pytest.mark.parametrize("text", [SPLIT, 'sch.cache_write("A", 0, "global")'])
def test_a_cell_run_twice_changes_nothing_and_says_what_to_do(cell, text):
    assert not cell(text)
    program, trace = cell.sch.program, cell.sch.trace
    assert "call undo() once" in str(cell(f"{text}\nmore = 1"))
    assert (cell.sch.program, cell.sch.trace) == (program, trace)
    assert not cell("sch.undo()")
    assert not cell(text)
    assert cell.sch.program == program


def test_cells_that_only_look_alike_run(cell):
    for _ in range(2):
        assert not cell(f"sch = tirsched.Schedule(relax)\n{SPLIT}")
    assert not cell("sch.add_unit_loop(\n    i)")
    assert not cell("sch.add_unit_loop(\n    j0)")
    assert not cell("# again\nsch.add_unit_loop(\n    j0)")
    assert not cell("for _ in range(2):\n    sch.add_unit_loop(j1)")


def test_an_interrupt_anywhere_in_a_step_leaves_the_schedule_usable():
    def interrupted(step, calls):
        def tracer(frame, event, arg):
            nonlocal calls
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # closing one swallows errors
                calls -= 1
            if calls == 0:
                raise KeyboardInterrupt

        outside = sys.gettrace()
        sys.settrace(tracer)
        try:
            step()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(outside)
        return False

    count, draw = 0, random.Random(0)
    for _ in range(40):
        sch = tirsched.Schedule(tirsched.parse(RELAX))
        i, j = sch.get_loops("A")
        before = sch.program
        step = partial(sch.cache_read, "A", 0, "global") if count % 2 else partial(sch.parallel, j)
        if interrupted(lambda step=step: _tried(step), int(2 ** draw.uniform(1, 12))):
            count += 1
            assert (sch.program is before, len(sch.trace)) == (True, 1)
            with pytest.raises(tirsched.IllegalSchedule):
                sch.reorder(j, i)
            sch.vectorize(j)
    assert count >= 15


def _tried(step):
    with contextlib.suppress(tirsched.ScheduleError):
        step()


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_a_cloned_schedule_keeps_its_handles_and_its_proofs(clone):
    original = tirsched.Schedule(tirsched.parse(RELAX))
    sch, (i, j) = clone((original, original.get_loops("A")))
    sch.vectorize(j)
    assert original.program == tirsched.parse(RELAX) != sch.program
    with pytest.raises(tirsched.IllegalSchedule) as refused:
        sch.reorder(j, i)
    with pytest.raises(tirsched.ParseError) as unread:
        tirsched.parse(RELAX.replace("1.0", "missing"))
    simulated = tirsched.SimulationError("a race", refused.value.witness)
    for error in (refused.value, unread.value, simulated, tirsched.Undecided("why")):
        other = clone(error)
        assert (type(other), str(other), vars(other)) == (type(error), str(error), vars(error))


def _function(*lines):
    return "\n".join(("@T.prim_func", "def f(A: T.Buffer((8,)), C: T.Buffer((8,))):", *lines))


def _block(depth, name, store):
    lines = "for i in range(8):", f'    with T.block("{name}"):'
    body = "        v = T.axis.spatial(8, i)", f"        {store}"
    return "\n".join("    " * depth + line for line in (*lines, *body))


def many_blocks():
    names = ["A", *(f"B{n}" for n in range(999)), "C"]
    scratch = (f"    {name} = T.alloc_buffer((8,))" for name in names[1:-1])
    blocks = (_block(1, b, f"{b}[v] = {a}[v] + 1.0") for a, b in zip(names, names[1:]))
    return _function(*scratch, *blocks), 1001


def many_loops():
    loops = ("    " * n + f"for i{n} in range({1 + (n % 20 == 0)}):" for n in range(1, 64))
    return _function(*loops, _block(64, "C", "C[v] = C[v] + A[v]")), 8


def many_terms():
    terms = " + ".join(f"A[(v + {n}) % 8]" for n in range(1000))
    return _function(_block(1, "C", f"C[v] = {terms}")), 1000


@pytest.mark.parametrize("make", [many_blocks, many_loops, many_terms])
def test_programs_at_the_limits_are_scheduled_shown_and_run(make):
    text, expected = make()
    sch = tirsched.Schedule(tirsched.parse(text))
    sch.vectorize(sch.split(sch.get_loops("C")[-1], [None, 4])[1])
    assert "T.vectorized(4)" in str(copy.deepcopy(sch).diff())
    for run in (partial(tirsched.simulate, sch.program), tirsched.build(sch.program)):
        c = np.zeros(8, "float32")
        run(np.ones(8, "float32"), c)
        assert (c == expected).all()


def test_importing_and_scheduling_load_only_what_they_need():
    script = f"""
import sys, tirsched
heavy = "tvm", "numpy", "islpy", "tirsched.intrinsics", "tirsched.display"
print(*(name for name in heavy if name in sys.modules), end="|")
sch = tirsched.Schedule(tirsched.parse({RELAX!r}))
sch.parallel(sch.get_loops("A")[1])
print(*(name for name in heavy if name in sys.modules), end="")
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root) == b"|islpy"


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_awkward_names_stay_harmless_in_generated_code(target):
    block = '*/ "\n#error injected'
    text = f"""
@T.prim_func
def switch(double: T.Buffer((8, 4)), größe: T.Buffer((8, 4)), threadIdx: T.float32):
    __shared__ = T.alloc_buffer((8, 4))
    for int, blockIdx in T.grid(8, 4):
        with T.block({block!r}):
            void, NULL = T.axis.remap("SS", [int, blockIdx])
            __shared__[void, NULL] = double[void, NULL] * threadIdx
    for int, linux in T.grid(8, 4):
        with T.block("double"):
            expf, double_1 = T.axis.remap("SS", [int, linux])
            größe[expf, double_1] = T.exp(__shared__[expf, double_1])
"""
    sch = tirsched.Schedule(tirsched.parse(text))
    outer = sch.get_loops("double")[0]
    sch.compute_at(block, outer)
    if target == "cuda":
        sch.bind(outer, "threadIdx.x")
    assert tirsched.parse(sch.program.script()) == sch.program
    kernel = tirsched.build(sch.program, target)
    assert "injected" not in kernel.source + kernel.assembly
    a, c = np.ones((2, 8, 4), "float32")
    (kernel if target == "cpu" else partial(tirsched.simulate, sch.program))(a, c, 2.0)
    np.testing.assert_allclose(c, np.exp(2.0), rtol=1e-6)
