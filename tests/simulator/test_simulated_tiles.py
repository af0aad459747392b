"""Whole tiles at once, against the same accesses made one cell at a time."""

from dataclasses import replace

import numpy as np
import pytest

import tirsched
from tirsched import ir, library
from tirsched.errors import SimulationError
from tirsched.simulator import execute
from tirsched.simulator.accesses import AccessTranslator


def outcome(program):
    rng = np.random.default_rng(0)
    arrays = [
        rng.standard_normal([extent.value for extent in buffer.shape]).astype(buffer.dtype)
        for buffer in program.buffers
    ]
    try:
        execute(program, *arrays)
    except SimulationError as error:
        return error.witness.kind, str(error)
    return "ran", arrays[-1].tobytes()


def variants(program):
    """The program, and then with each of some kinds of statement missing or displaced."""
    yield program
    for kind in ir.Barrier, ir.Wait, ir.Fence, ir.BulkCopy:
        body = ir.map_stmts(program.body, lambda s, kind=kind: () if isinstance(s, kind) else s)
        if body is not program.body:
            yield replace(program, body=body)
    calls = [stmt for stmt in ir.walk(*program.body) if isinstance(stmt, ir.IntrinsicCall)]
    call, n = next((c, n) for c in calls for n, tile in enumerate(c.tiles) if tile.buffer.is_shared)
    tile, tiles = call.tiles[n], list(call.tiles)
    origin = *tile.origin[:-1], ir.index_op("-", tile.buffer.shape[-1], 3)
    tiles[n] = replace(tile, origin=origin, offset=None)
    moved = replace(call, tiles=tuple(tiles))
    yield replace(program, body=ir.replace_stmt(program.body, call, moved))


@pytest.mark.parametrize("using", ["mma", "wgmma"])
def test_tiles_give_the_results_and_the_faults_that_cells_do(using, monkeypatch):
    schedule = library.matmul(64, 64, 64, using=using)
    programs = list(variants(tirsched.lower(schedule.program, "cuda", arch="sm_90a")))
    by_tiles = list(map(outcome, programs))
    monkeypatch.setattr(AccessTranslator, "_takes_tiles", lambda *_: False)
    assert by_tiles == list(map(outcome, programs))
    assert {kind for kind, _ in by_tiles} >= {"ran", "race", "bounds"}
