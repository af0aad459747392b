"""Programs written among Python code."""

import linecache
import math
import os
import pty
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
import pytest

from tirsched import parse, parse_file
from tirsched import script as T
from tirsched.errors import ParseError
from tirsched.script import ir as I

TEXT = """\
@T.prim_func
def fill(A: T.Buffer((6, 4), "float16")):
    for i, j in T.grid(6, 4):
        A[i, j] = 0.5
"""
COLUMNS = 4
ROOT = Path(__file__).parents[2]


def make(rows, dtype, settings, negate=False):
    shape = (rows, COLUMNS)

    @T.prim_func(s_tir=True)
    def fill(A: T.Buffer(shape, dtype)):
        for i, j in T.grid(rows, COLUMNS):
            if negate:
                A[i, j] = -settings.value
            else:
                A[i, j] = settings.value / math.sqrt(4)

    return fill


@pytest.mark.parametrize(("rows", "dtype"), [(6, "float16"), (np.int64(6), np.dtype("float16"))])
def test_closes_over_constants(rows, dtype):
    program = make(rows, dtype, SimpleNamespace(value=np.float32(1)))
    assert program == parse(TEXT)
    where = program.body[0].location
    assert where.file == __file__
    assert linecache.getline(__file__, where.line)[where.column - 1 :].startswith("for i, j in")


def test_module_class():
    size = T.int64(3) * 2

    @I.ir_module
    class Module:
        @T.prim_func
        def fill(A: T.Buffer[(size, 4), "float16"]):  # noqa: F821
            for i, j in T.grid(6, 4):
                A[i, j] = 0.5

    assert list(Module) == ["fill"]
    assert Module["fill"] == Module.fill == parse(TEXT)


def test_sizes_declared_outside():
    n, m = T.int32(), TypeVar("m")

    @T.prim_func
    def f(A: T.Buffer((n + 1, m)), a: T.handle, x: T.float32):
        B = T.match_buffer(a, (n,))
        B[n - 1] = A[n, m - 1] * x

    assert [(size.name, size.dtype) for size in f.sizes] == [("n", "int32"), ("m", "int64")]


def test_mistake_names_the_real_line():
    weights = np.ones(4)
    with pytest.raises(ParseError, match="a Python ndarray cannot be indexed") as caught:

        @T.prim_func
        def f(A: T.Buffer((4,))):
            A[0] = weights[0]

    assert linecache.getline(__file__, caught.value.location.line).strip() == "A[0] = weights[0]"


def test_notebook_cell(monkeypatch):
    name, cell = "<cell-7>", f"rows = 6\n{TEXT.replace('6,', 'rows,')}"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    namespace = {"T": T, "__name__": "__main__"}
    exec(compile(cell, name, "exec"), namespace)
    assert namespace["fill"] == parse(TEXT)
    assert namespace["fill"].body[0].location.line == 4


def test_lost_source_is_explained():
    with pytest.raises(ParseError, match="pass its text to tirsched.parse"):
        exec(TEXT, {"T": T})


def test_command_line():
    code = f"from tirsched import script as T\n{TEXT}print(fill)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert parse(printed) == parse(TEXT)


def typed_at_the_prompt(text, home):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    environment = os.environ | {"HOME": str(home), "TERM": "dumb", "PYTHON_BASIC_REPL": "1"}
    with subprocess.Popen([sys.executable, "-q"], cwd=ROOT, env=environment, **streams) as python:
        os.close(terminal)
        os.write(keyboard, f"from tirsched import script as T\n{text}\nexit()\n".encode())
        python.wait(timeout=120)
    os.close(keyboard)


@pytest.mark.parametrize("repeats", [1, 2])
def test_interactive_prompt(repeats, tmp_path):
    text, saved = TEXT + "        A[i, j] += 1\n" * repeats, tmp_path / "saved.py"
    save = f"import pathlib; pathlib.Path({str(saved)!r}).write_text(fill.script())"
    typed_at_the_prompt(f"{text}\n{save}", tmp_path)
    # The history drops a repeated line. Then the function may be refused, but never misread.
    read = [parse_file(path) for path in tmp_path.glob(saved.name)]
    assert read == [parse(text)] or (repeats == 2 and not read)
