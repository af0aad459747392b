"""Every program of the legality cases parses, prints and parses back."""

import tomllib
from pathlib import Path

import pytest

from tirsched.script import parse

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.toml"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_round_trip(path):
    case = tomllib.loads(path.read_text())
    for text in filter(None, (case["program"], case.get("intrinsic"))):
        program = parse(text)
        again = parse(program.script())
        assert again == program
        assert again.script() == program.script()
