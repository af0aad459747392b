"""`gpu_measure.py` holds the libraries of two releases at once, and keeps them apart."""

import json
from pathlib import Path

import gpu_build
import numpy as np
import pytest

import tirsched

gpu_measure = pytest.importorskip("gpu_measure")  # needs torch, which CI installs

FILL = """
def fill(A: T.Buffer((2, 8), "int32")):
    S = T.alloc_buffer((100000,), "int32")
    for i in T.parallel(100000):
        S[i] = {value}
    for i, j in T.grid(2, 8):
        A[i, j] = S[i * 99992 + j]
"""


def test_libraries_with_the_same_names_keep_their_own_code(tmp_path, monkeypatch):
    folders = []
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        program = tirsched.parse(FILL.format(value=value))
        tirsched.build(program).export(folder / "0.so")
        entry = {"name": "fill", "workload": "fill", "library": "0.so"}
        (folder / "kernels.json").write_text(
            json.dumps([entry | {"shapes": gpu_build.shapes(program)}])
        )
        monkeypatch.chdir(folder)
        folders.append(gpu_measure.read(Path()))
    entries = list(folders[0].values())
    gpu_measure.pair(entries, folders[1])
    kernels = [gpu_measure.load(entry) for entry in gpu_measure.with_earlier(entries)]
    arrays = np.zeros((2, *entries[0]["shapes"][0]), "int32")
    for kernel, array in zip(kernels, arrays):
        kernel(array)
    assert arrays.tolist() == [[[1] * 8] * 2, [[2] * 8] * 2]


def test_an_earlier_kernel_of_another_shape_is_refused():
    entry = {"name": "softmax", "workload": "softmax", "shapes": [[2, 8], [2, 8]]}
    with pytest.raises(SystemExit, match="something else"):
        gpu_measure.pair([entry], {"softmax": entry | {"shapes": [[4, 8], [4, 8]]}})


def test_each_time_goes_to_its_own_kernel(monkeypatch):
    monkeypatch.setattr(gpu_measure, "microseconds", float)
    peer_us, new_us, old_us = gpu_measure.take_turns(["30", "10", "20"])
    old = {"error": 0, "us": old_us}
    entry = {"name": "k", "error": 0, "us": new_us, "ratio": 3, "peer": "a copy", "earlier": old}
    assert peer_us == 30 and "now 2.000× as fast" in gpu_measure.report(entry)
