"""Files as people save them, and text at and past the limits."""

import sys
import textwrap
import threading

import pytest

from tirsched.errors import ParseError
from tirsched.ir import Block, For, Store, walk
from tirsched.ir.recursion import deep_recursion
from tirsched.script import limits, parse, parse_file

CLEAN = """\
@T.prim_func
def main(A: T.Buffer((8,), "float32")):
    for i in range(8):
        with T.block("double"):
            vi = T.axis.spatial(8, i)
            A[vi] = A[vi] * 2
"""
INDENTED = textwrap.indent(CLEAN, "    ")
OTHER = CLEAN.replace("main", "other").replace("* 2", "* 3")
VARIANTS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": f"# café – größe\n{CLEAN}".encode("cp1252"),
    "coding comment": f"# coding: koi8-r\n{CLEAN}".replace("vi", "ряд").encode("koi8-r"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace("    ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "colours": CLEAN.replace("for", "\x1b[1;32mfor\x1b[0m"),
    "no last newline": CLEAN.rstrip(),
    "end-of-file mark": CLEAN + "\x1a",
    "blank lines": CLEAN.replace("\n", "  \n\n \t\n"),
    "indented": f"\n# a comment\n{INDENTED}  ",
    "indented, then stripped": INDENTED.strip(),
    "docstrings": '"""A file."""\n' + CLEAN.replace("    for", '    """A\nfunction."""\n    for'),
    "non-ASCII names": CLEAN.replace("vi", "行").replace("A", "Ä"),
    "imports": f"import os\nimport tvm\nfrom tvm.script import tir as T\n{CLEAN}",
    "alias": "from tirsched import script as S\n" + CLEAN.replace("T.", "S."),
    "alias without import": CLEAN.replace("T.", "Tx."),
    "dotted": "import tvm\n" + CLEAN.replace("T.", "tvm.script.tirx."),
    "imported words": "from tvm.script.tir import *\nfrom tvm.script.tir import block\n"
    + CLEAN.replace("T.block", "block"),
    "options": CLEAN.replace("prim_func", "prim_func(s_tir=True, private=True)"),
    "no decorator": CLEAN.removeprefix("@T.prim_func\n"),
    "return type": CLEAN.replace(")):", ")) -> None:"),
    "module": f"@I.ir_module\nclass Module:\n{INDENTED}",
    "several": f"{OTHER}\n{CLEAN}\ndef helper(x):\n    return x\n",
    "constants": "M, K = 2, 4\nN: int = M * K\nD = 'float32'\n"
    + CLEAN.replace("8", "N").replace('"float32"', "D")
    + "N = 9\n",
    "code around": f"import sys\nsys.exit(1)\n{CLEAN}\nif __name__ == '__main__':\n    1 / 0\n",
    "version": f"# tirsched script, version 1\n{CLEAN}",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name, tmp_path):
    data = VARIANTS[name]
    path = tmp_path / "kernel.py"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    program = parse_file(path)
    assert program == parse(CLEAN) == parse(data)
    *_, store = walk(*program.body)
    assert store.location.file == str(path)
    assert store.location.text.endswith("* 2")


def test_error_points_into_the_text_as_written():
    with pytest.raises(ParseError) as caught:
        parse(
            "\n" + INDENTED.replace("A[vi] = A[vi]", "A[vi] = A['é' == 'é' and vj]"),
            filename="k.py",
        )
    assert str(caught.value).startswith("k.py:7:42: vj is not defined")


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", None, "no function"),
        (OTHER + OTHER.replace("other", "third"), None, "name one of other, third"),
        (CLEAN, "absent", "no function called 'absent'"),
        (CLEAN + CLEAN, None, "several functions are called 'main'"),
        ("# tirsched script, version 2\nfunction main {", None, "version 2.*upgrade"),
        (CLEAN.replace("i in", "i\0in"), None, r":3:10: not text"),
        (CLEAN.replace("        with", "\twith"), None, ":4:.*tabs"),
        ("N = 8\nN += input()\n" + CLEAN.replace("8", "N"), None, "line 2 would have to run"),
        ("N = [8]\nN[0] = 4\n" + CLEAN.replace("8", "N[0]"), None, "line 2 would have to run"),
        ("from sizes import N\n" + CLEAN.replace("8", "N"), None, "N is imported"),
    ],
)
def test_refusal(text, name, message):
    with pytest.raises(ParseError, match=message):
        parse(text, name=name)


def test_name_picks_a_function():
    modules = f"class Before:\n{INDENTED}class After:\n{INDENTED.replace('* 2', '* 5')}"
    assert parse(OTHER + CLEAN, name="other") == parse(OTHER)
    assert parse(modules, name="Before.main") == parse(CLEAN) != parse(modules, name="After.main")


def test_text_is_never_run(tmp_path):
    call = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert parse(f"x = {call}\n@{call}\n{CLEAN}") == parse(CLEAN)
    for text in CLEAN.replace("* 2", f"* {call}"), CLEAN.replace("(8,)", f'("{call}",)'):
        with pytest.raises(ParseError):
            parse(text)
    assert list(tmp_path.iterdir()) == []


def with_body(*lines):
    return "@T.prim_func\ndef f(A: T.Buffer((8,)), n: T.int32):\n" + "".join(
        f"    {x}\n" for x in lines
    )


def round_trip(text):
    limit = sys.getrecursionlimit()
    program = parse(text)
    assert parse(program.script()) == program
    assert sys.getrecursionlimit() == limit
    return program


def count(kind, program):
    return sum(isinstance(stmt, kind) for stmt in walk(*program.body))


def test_a_megabyte_of_blocks():
    nest = CLEAN.partition("):\n")[2].replace("double", "b" * 900)
    text = with_body() + nest * 1100
    assert len(text) > 2**20
    assert count(Block, round_trip(text)) == 1100


def test_nested_loops():
    lines = [f"{' ' * n}for i in T.unroll(2):" for n in range(90)] + [" " * 90 + "A[i] = 0"]
    assert count(For, round_trip(with_body(*lines))) == 90


@pytest.mark.parametrize("operator", [" + ", " * A[0] - ", " < 1 and 0 < "])
def test_long_expression(operator):
    program = round_trip(with_body("A[0] = " + operator.join(["A[n]"] * 1900)))
    assert deep_recursion(hash)(program.body[0].value) is not None


def test_expression_with_more_brackets_than_python_reads():
    steps = ["v = T.meta_var(T.max(n - v, 0))"] * 900
    program = round_trip(
        with_body("v = T.meta_var(n)", *steps, "if n < 0:", "  pass", "elif v > 0:", "  A[v] = 1")
    )
    assert count(Store, program) == 1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["#" * limits.MAX_TEXT_BYTES], "limit of 4 MiB"),
        (["A[0] = " + " + ".join(["n"] * 2100)], "nested too deeply"),
        (["A[0] = " + "+".join(["n"] * 500_000)], "nested too deeply"),
        (["A[0] = " + " or ".join(["n < 1"] * 2100)], "nested too deeply"),
        (["A[0] = " + "-" * 100_000 + "n"], "nested too deeply"),
        (["A[0] = " + "(" * 1000 + "n" + ")" * 1000], "too many nested parentheses"),
        (["v = n", *["v = T.meta_var(v + v)"] * 100], "expression is too large"),
        (["v = n", *["v = T.meta_var(v + v)"] * 15, *["A[0] = v"] * 100], "program is too large"),
        (["v = 1,", *["v = v, v"] * 100], "too large"),
        (["v = 'a'", *["v = v + v"] * 100], "too large"),
        ([f"for {'_, ' * 200} in T.grid({'2, ' * 200}): pass"], "limit is 128"),
        (["if n < 0: pass", *["elif n < 0: pass"] * 300], "limit is 256"),
        ([f"{' ' * n}if n:" for n in range(120)] + [" " * 120 + "pass"], "too many levels"),
        (["with T.block('b'): pass"] * 10_001, "too many blocks"),
        (["S = T.alloc_buffer((1,) * 65)"], "limit is 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit(lines, message):
    with pytest.raises(ParseError, match=message):
        parse(with_body(*lines))


def test_headroom_outlasts_a_call_in_another_thread():
    @deep_recursion
    def descend(levels):
        if levels == 1000:
            other = threading.Thread(target=parse, args=(CLEAN,))
            other.start()
            other.join()
        return levels and 1 + descend(levels - 1)

    limit = sys.getrecursionlimit()
    assert descend(3000) == 3000
    with pytest.raises(RecursionError):
        descend(-1)
    assert sys.getrecursionlimit() == limit
