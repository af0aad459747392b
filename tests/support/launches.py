"""Placed programs for the tests of code generation, made without lowering and its proofs."""

from dataclasses import replace

import pytest

from support.cuda_on_host import compile_for_host
from support.fragments import expanded
from support.synchronised import synchronised
from tirsched import codegen, ir
from tirsched.hardware.target import Target
from tirsched.lowering import flatten, vectors
from tirsched.lowering.arithmetic import with_machine_arithmetic
from tirsched.script import parse

ON_CUDA = ["cuda on the host", pytest.param("cuda", marks=pytest.mark.gpu)]
EVERYWHERE = ["cpu", *ON_CUDA]


def compile_placed(program, target, **options):
    program = synchronised(with_instructions(program, target), target)
    return codegen.compile_placed(with_machine_arithmetic(program, target), target, **options)


def build(program, where="cpu", **options):
    """Compiles a placed program, or the text of one."""
    if isinstance(program, str):
        program = placed(program, on_gpu=where != "cpu")
    if where == "cuda on the host":
        target = Target("cuda", options.get("arch", "sm_80"))
        program = synchronised(with_instructions(program, target))
        return compile_for_host(with_machine_arithmetic(program, target), **options)
    target = Target.resolve(where)
    return compile_placed(expanded(program, target), target, **options)


def with_instructions(program, target):
    """Lowering alone makes instructions of asynchronous stores, and of CUDA's vectorized loops."""
    marks = (
        (getattr(s, "kind", None), getattr(s, "is_async", False)) for s in ir.walk(*program.body)
    )
    is_cuda = target.kind == "cuda"
    is_marked = any(kind == "vectorized" and is_cuda or is_async for kind, is_async in marks)
    if not target.is_gpu or program.reference or not is_marked:
        return program
    program = replace(program, body=flatten.from_zero(program.body))
    program = replace(program, body=vectors.with_vectors(program, is_gpu=True))
    body, alignments = vectors.with_aligned_vectors(program, target)
    return _aligned(replace(program, body=body), alignments)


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
    return _aligned(program, dict.fromkeys(program.buffers, alignment))


def _aligned(program, alignments):
    params, body = program.params, program.body
    for old, alignment in alignments.items():
        if old.alignment < alignment:
            new = replace(old, alignment=alignment)
            params = tuple(new if param is old else param for param in params)
            body = ir.replace_buffer(body, old, new)
    return replace(program, params=params, body=body)
