"""What a wheel would hold, and what the metadata promises."""

import configparser
import re
from pathlib import Path

import tirsched

ROOT = Path(__file__).parents[2]
FILES = [
    path
    for path in (ROOT / "tirsched").rglob("*")
    if path.is_file() and "__pycache__" not in path.parts
]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def test_every_file_is_a_module_of_a_package_or_is_listed_as_data():
    patterns = SETUP["options.package_data"]["*"].split(", ")
    packages = {path.parent for path in FILES if path.name == "__init__.py"}
    listed = {path for package in packages for p in ("*.py", *patterns) for path in package.glob(p)}
    assert set(FILES) - listed == set()


def test_every_extra_that_a_message_or_a_page_names_exists():
    texts = [path.read_text("utf-8") for path in (*FILES, *ROOT.glob("docs/*.md"))]
    named = {extra for text in texts for extra in re.findall(r"tirsched\[(\w+)\]", text)}
    assert {"cuda"} <= named <= set(SETUP["options.extras_require"])


def test_the_versions_agree():
    assert SETUP["metadata"]["version"] == tirsched.__version__
    assert f"## {tirsched.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
