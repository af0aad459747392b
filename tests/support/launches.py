"""Placed programs for the backend's tests, made without the lowering and so without its proofs."""

from dataclasses import replace

import pytest

from support.cuda_on_host import compile_for_host
from support.fragments import expanded
from support.synchronised import synchronised
from tirsched import codegen, ir
from tirsched.hardware.target import Target
from tirsched.script import parse

ON_CUDA = ["cuda on the host", pytest.param("cuda", marks=pytest.mark.gpu)]
EVERYWHERE = ["cpu", *ON_CUDA]


def compile_placed(program, target, **options):
    return codegen.compile_placed(synchronised(program, target), target, **options)


def build(program, where="cpu", **options):
    """Compiles a placed program, or the text of one."""
    if isinstance(program, str):
        program = placed(program, on_gpu=where != "cpu")
    if where == "cuda on the host":
        return compile_for_host(synchronised(program), **options)
    target = Target.resolve(where)
    return compile_placed(expanded(program, target), target, **options)


def placed(text, on_gpu=False):
    """On a GPU each nest of bound loops is a launch, and so is each other nest, of one thread.

    On the CPU, bound loops are serial.
    """
    program = parse(text)
    if on_gpu:
        return replace(program, body=launches(program.body))

    def unbind(stmt):
        is_bound = isinstance(stmt, ir.For) and stmt.kind == "bound"
        return replace(stmt, kind="serial", thread=None) if is_bound else stmt

    return replace(program, body=ir.map_stmts(program.body, unbind))


def launches(body):
    return tuple(map(_launch, body))


def _launch(stmt):
    axes, body = [], (stmt,)
    while len(body) == 1 and isinstance(body[0], ir.For) and body[0].kind == "bound":
        axes.append(ir.LaunchAxis(body[0].var, body[0].thread, body[0].extent))
        body = body[0].body
    if not axes and any(getattr(inner, "kind", None) == "bound" for inner in ir.walk(stmt)):
        return ir.map_children(stmt, launches)
    return stmt if isinstance(stmt, ir.Allocate | ir.Let) else ir.Launch(tuple(axes), body)


def with_alignment(program, alignment):
    """Every parameter demands that alignment."""
    params, body = list(program.params), program.body
    for position, param in enumerate(params):
        if isinstance(param, ir.Buffer):
            params[position] = replace(param, alignment=alignment)
            body = ir.replace_buffer(body, param, params[position])
    return replace(program, params=tuple(params), body=body)
