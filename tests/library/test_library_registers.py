"""The library's large products keep their fragments in registers, and store neighbours together."""

import re
import subprocess

import pytest

import tirsched
from tirsched.runtime import toolchain


@pytest.mark.parametrize(
    ("using", "store", "cells_in_a_store"),
    [
        ("wgmma", r"stmatrix\S*\.x4", 8),
        ("mma", r"st\.global\.[ub]32", 2),
        ("wmma", r"st\.global\.v2\.[ub]32", 4),
    ],
)
def test_a_large_product_stays_in_registers(using, store, cells_in_a_store, tmp_path):
    program = tirsched.library.matmul(4096, 4096, 4096, using=using).program
    (tmp_path / "kernel.cu").write_text(tirsched.build(program, "cuda", arch="sm_90a").source)
    options = "--cubin", "--keep", "-Xptxas=-v", "-gencode=arch=compute_90a,code=sm_90a"
    command = [toolchain.find_nvcc(), *options, "kernel.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert " 0 bytes stack frame, 0 bytes spill stores" in result.stderr
    ptx, sums = (tmp_path / "kernel.ptx").read_text(), 128  # in each thread
    assert ".local" not in ptx
    assert len(re.findall(r"cvt\.rn\.f16x2\.f32", ptx)) == sums // 2
    assert len(re.findall(store, ptx)) == sums // cells_in_a_store
