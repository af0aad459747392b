"""What a call means. The checker and the simulator trust this file."""

from __future__ import annotations

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.hardware.registry import lookup


def expand(call: ir.IntrinsicCall) -> ir.Body:
    """The block-free statements that the call means, over variables of their own."""
    return ir.fresh_copy(retargeted(call, ir.without_blocks(lookup(call.intrinsic).meaning.body)))


def output_shapes(call: ir.IntrinsicCall) -> tuple[tuple[int, ...], ...]:
    """Asynchronous intrinsics take turns at an accumulator only if they agree on these."""
    intrinsic = lookup(call.intrinsic)
    outputs = (x for x in intrinsic.meaning.buffers if x in intrinsic.outputs)
    return tuple(tuple(ir.constant_value(extent) or 0 for extent in x.shape) for x in outputs)


def retargeted(call: ir.IntrinsicCall, meaning: ir.Body) -> ir.Body:
    """Statements of the meaning, on the call's tiles and with its claims, after a `Let` for each
    scalar.
    """
    intrinsic = lookup(call.intrinsic)
    operands = intrinsic.meaning.buffers
    scalars = [param for param in intrinsic.meaning.params if isinstance(param, ir.Var)]
    fits = len(operands) == len(call.tiles) and all(map(_fits, call.tiles, operands))
    fits = fits and [x.dtype for x in scalars] == [x.dtype for x in call.scalars]
    if not fits or any(operands[n] in intrinsic.outputs for n in call.inputs):
        raise ScheduleError(
            f"the operands of this call do not fit the intrinsic {call.intrinsic!r}; "
            "if it was registered again, tensorize again"
        )
    tiles, claims = dict(zip(operands, call.tiles)), iter(call.claims)

    def load(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Load):
            return expr
        return ir.Load(tiles[expr.buffer].buffer, cell(tiles[expr.buffer], expr.indices))

    def retarget(stmt: ir.Stmt) -> ir.Stmt:
        stmt = ir.map_own_exprs(stmt, lambda expr: ir.map_expr(expr, load))
        if not isinstance(stmt, ir.Store):
            return ir.updated(stmt, location=call.location)
        tile = tiles[stmt.buffer]
        indices = cell(tile, stmt.indices)
        return ir.Store(tile.buffer, indices, stmt.value, call.location, next(claims, None))

    own = {scalar: ir.Var(scalar.name, scalar.dtype) for scalar in scalars}
    lets = (ir.Let(var, value, call.location) for var, value in zip(own.values(), call.scalars))
    return *lets, *ir.map_stmts(ir.substitute(meaning, own), retarget)


def cell(tile: ir.Tile, indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
    """The buffer's indices for a cell of the operand."""
    offsets = dict(zip(tile.dims, indices))
    return tuple(ir.index_op("+", x, offsets.get(dim, 0)) for dim, x in enumerate(tile.origin))


def _fits(tile: ir.Tile, operand: ir.Buffer) -> bool:
    along = [dim for dim in tile.dims if dim is not None]
    return (
        tile.buffer.dtype == operand.dtype
        and len(tile.origin) == len(tile.buffer.shape)
        and len(tile.dims) == len(operand.shape)
        and len(along) == len(set(along) & set(range(len(tile.origin))))
        and all(ir.constant_value(n) == 1 for n, d in zip(operand.shape, tile.dims) if d is None)
    )
