"""The record that describes an intrinsic, and what makes one valid."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import MappingProxyType

from tirsched import ir
from tirsched.intrinsics import layouts, registry
from tirsched.intrinsics.nests import Irregular, Nest
from tirsched.ir.printer import print_expr

_GROUPS = {1: "a thread", 32: "a warp", 64: "a wavefront", 128: "a warpgroup"}
_MEMORY = ("global", "shared", "shared.dyn", "local")
_KINDS = ("cpu", "cuda", "rocm")
_TARGET = re.compile(r"cpu|cuda|rocm|sm_[1-9][0-9]{1,2}a?|gfx[0-9a-f]{3,4}")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MAX_ALIGNMENT = 1024


@dataclass(frozen=True, kw_only=True)
class Operand:
    """What an intrinsic requires of one operand. Sizes are those left after narrowing.

    scope: one or several. By default the meaning's, where "global" stands for any memory.
    alignment: bytes that the address of the tile's first cell is a multiple of.
    stride_alignment: bytes that the distance between its rows is a multiple of.
    origin_multiple, shape_multiple: a number, or one for each dimension, that divides
        the tile's origin, or the buffer's extent. For a fragment, both are its shape.
    layout: for a fragment, a function from (lane, element) to the cell held there. If the vendor
        does not publish it, a string: fragments are compatible when their strings are equal.
    lane_address: for memory, a function from a lane to the cell whose address that lane passes.
    within_chunk: whether only the aligned 16 bytes around that address are touched, so that the
        buffer may be swizzled.
    descriptor: "k-major" or "mn-major", to pass a swizzled tile as wgmma's matrix descriptor.
    """

    scope: str | Sequence[str] = ()
    alignment: int = 1
    stride_alignment: int = 1
    origin_multiple: int | Sequence[int] = ()
    shape_multiple: int | Sequence[int] = ()
    layout: Callable[[int, int], Sequence[int]] | str | None = None
    lane_address: Callable[[int], Sequence[int]] | None = None
    within_chunk: bool = False
    descriptor: str | None = None


@dataclass(frozen=True, init=False, repr=False)
class Intrinsic:
    """An instruction, or a routine, that `Schedule.tensorize` can put in place of a loop nest.

    meaning: a program, or its text, that computes the same. Its parameters are the operands.
    lanes: how many threads run it together: 1, 32 (a warp), 64 (a wavefront) or 128 (a warpgroup).
    targets: where it exists, by default anywhere: "cpu", "cuda", "rocm", "sm_80" (that one and
        later), "sm_90a" or "gfx942" (that one alone).
    operands: requirements, by the name of the parameter.
    implementation: by kind of target, what to emit instead of the meaning. For "cpu" and "cuda"
        it is source that defines a function called `name`; for "rocm", the name of one of LLVM's
        mfma intrinsics. That it computes the meaning is taken on trust.
    asynchronous: whether it only starts the work, in wgmma's queue.
    """

    name: str
    meaning: ir.Program
    lanes: int
    targets: tuple[str, ...]
    operands: Mapping[str, Operand]
    implementation: Mapping[str, str]
    asynchronous: bool

    def __init__(
        self,
        name: str,
        meaning: ir.Program | str,
        *,
        lanes: int = 1,
        targets: str | Sequence[str] = (),
        operands: Mapping[str, Operand] | None = None,
        implementation: Mapping[str, str] | None = None,
        asynchronous: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise TypeError(f"an intrinsic's name is a line of text, not {name!r}")
        if isinstance(meaning, str):
            from tirsched.script import parse

            meaning = parse(meaning)
        if not isinstance(meaning, ir.Program):
            raise TypeError(f"the meaning of {name} must be a program or its text, not {meaning!r}")
        # Its variables are its own, even if the same program is being scheduled.
        meaning = ir.Program(meaning.name, meaning.params, ir.fresh_copy(meaning.body))
        vars(self).update(name=name, meaning=meaning, lanes=lanes, targets=_strings(targets))
        vars(self).update(implementation=_frozen("implementation", implementation, str))
        vars(self).update(asynchronous=bool(asynchronous))
        try:
            _check_options(self)
            _check_meaning(self)
            resolved = _resolve_operands(self, _frozen("operands", operands, Operand))
        except (ValueError, Irregular) as problem:
            raise ValueError(f"intrinsic {name}: {problem}") from None
        vars(self).update(operands=MappingProxyType(resolved))

    def register(self) -> Intrinsic:
        """Makes the name known to `tensorize`, in place of any earlier record of yours.

        Blocks that were tensorized with the earlier one are matched and proved again when built.
        """
        return registry.register(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Callable[..., Intrinsic], tuple[str, ir.Program]]:
        make = partial(
            Intrinsic,
            lanes=self.lanes,
            targets=self.targets,
            operands=dict(self.operands),
            implementation=dict(self.implementation),
            asynchronous=self.asynchronous,
        )
        return make, (self.name, self.meaning)

    def __repr__(self) -> str:
        operands = ", ".join(
            f"{buffer.name}: {buffer.dtype}{list(shape_of(buffer))}"
            for buffer in self.meaning.buffers
        )
        return f"<Intrinsic {self.name}({operands}), run by {_GROUPS[self.lanes]}>"

    def _repr_html_(self) -> str:
        from tirsched.display import lanes, markup

        return markup.page(lanes.intrinsic_html(self))

    @cached_property
    def nest(self) -> Nest:
        return Nest(self.meaning.body, {})

    @cached_property
    def outputs(self) -> frozenset[ir.Buffer]:
        return frozenset(statement.store.buffer for statement in self.nest.statements)

    @cached_property
    def lane_cells(self) -> dict[ir.Load, layouts.LaneTable] | None:
        return layouts.shared_out(self)

    def scopes(self, operand: ir.Buffer) -> tuple[str, ...]:
        return tuple(self.operands[operand.name].scope)


def shape_of(operand: ir.Buffer) -> tuple[int, ...]:
    return tuple(ir.constant_value(extent) or 0 for extent in operand.shape)


def per_dimension(numbers: int | Sequence[int], operand: ir.Buffer) -> tuple[int, ...]:
    return (numbers,) * len(operand.shape) if isinstance(numbers, int) else tuple(numbers)


def _strings(value: str | Sequence[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _frozen(option: str, mapping: Mapping | None, kind: type) -> Mapping:
    mapping = {} if mapping is None else mapping
    if not isinstance(mapping, Mapping) or not all(isinstance(v, kind) for v in mapping.values()):
        raise TypeError(f"{option} must be a dict whose values are each {kind.__name__}")
    return MappingProxyType(dict(mapping))


def _check_options(intrinsic: Intrinsic) -> None:
    if type(intrinsic.lanes) is not int or intrinsic.lanes not in _GROUPS:
        choices = ", ".join(f"{lanes} for {group}" for lanes, group in _GROUPS.items())
        raise ValueError(f"lanes is {intrinsic.lanes!r}; choose {choices}")
    for target in intrinsic.targets:
        if not isinstance(target, str) or not _TARGET.fullmatch(target):
            raise ValueError(f"{target!r} is not a target such as 'cpu', 'sm_80' or 'gfx942'")
    is_like_wgmma = (intrinsic.lanes, intrinsic.targets) == (128, ("sm_90a",))
    if intrinsic.asynchronous and not (is_like_wgmma and "cuda" in intrinsic.implementation):
        raise ValueError("only CUDA source for 128 lanes and the target 'sm_90a' is asynchronous")
    for kind in intrinsic.implementation:
        if kind not in _KINDS:
            raise ValueError(f"an implementation is for 'cpu', 'cuda' or 'rocm', not {kind!r}")
        if kind != "rocm" and not _IDENTIFIER.fullmatch(intrinsic.name):
            raise ValueError("its source must define a function of this name, which C forbids")
        if kind != "rocm" and not re.search(
            rf"\b{intrinsic.name}\b", intrinsic.implementation[kind]
        ):
            raise ValueError(f"the {kind} source must define a function called {intrinsic.name}")


def _check_meaning(intrinsic: Intrinsic) -> None:
    meaning = intrinsic.meaning
    for param in meaning.params:
        if not isinstance(param, ir.Buffer):
            raise ValueError(f"{param.name} is a scalar; make it a buffer of one cell")
        if min(shape_of(param), default=1) < 1:
            raise ValueError(f"the shape of {param.name} must be constant and not empty")
    if len({buffer.name for buffer in meaning.buffers}) < len(meaning.buffers):
        raise ValueError("two parameters have the same name")
    for stmt in ir.walk(*meaning.body):
        if isinstance(stmt, ir.For) and stmt.kind not in ("serial", "unrolled"):
            raise ValueError(f"the meaning is a plain program, but {stmt.var.name} is {stmt.kind}")
        if not isinstance(stmt, ir.Store | ir.Let | ir.If) and ir.loads(*ir.expressions(stmt)):
            raise ValueError("the loops and bindings of the meaning must not depend on data")
        if not set(meaning.sizes).isdisjoint(ir.variables(*ir.expressions(stmt))):
            raise ValueError("the meaning must not compute with its strides")
    if not intrinsic.nest.statements:
        raise ValueError("the meaning stores nothing")
    _check_accesses(intrinsic.nest, meaning.buffers)


def _check_accesses(nest: Nest, operands: tuple[ir.Buffer, ...]) -> None:
    used: dict[ir.Buffer, list[set[int]]] = {}
    for statement in nest.statements:
        iterations = nest.iterations(statement)
        for access in statement.accesses:
            forms = [moving + fixed for moving, fixed in map(nest.split, access.indices)]
            if any(not form.dims <= nest.counters for form in forms):
                raise ValueError(f"the indices of {print_expr(access)} must not depend on data")
            cells = iterations.table(forms)[iterations.active]
            if (cells < 0).any() or (cells >= shape_of(access.buffer)).any():
                raise ValueError(f"{print_expr(access)} goes outside {access.buffer.name}")
            for seen, column in zip(
                used.setdefault(access.buffer, [set() for _ in forms]), cells.T
            ):
                seen.update((column.min(), column.max()))
    for operand in operands:
        if operand not in used:
            raise ValueError(f"the meaning never uses {operand.name}")
        for dim, (seen, extent) in enumerate(zip(used[operand], shape_of(operand))):
            if len(seen) == 1 < extent:
                raise ValueError(
                    f"dimension {dim} of {operand.name} has one index, so needs extent 1"
                )


def _resolve_operands(intrinsic: Intrinsic, given: Mapping[str, Operand]) -> dict[str, Operand]:
    buffers = {buffer.name: buffer for buffer in intrinsic.meaning.buffers}
    for name in given.keys() - buffers.keys():
        raise ValueError(f"there is no operand {name!r}; the meaning has {', '.join(buffers)}")
    resolved = {}
    for name, buffer in buffers.items():
        try:
            resolved[name] = _resolve(given.get(name, Operand()), buffer, intrinsic.lanes)
        except ValueError as problem:
            raise ValueError(f"operand {name}: {problem}") from None
    return resolved


def _check_descriptor(operand: Operand, buffer: ir.Buffer) -> None:
    if operand.descriptor not in ("k-major", "mn-major"):
        raise ValueError(f"a descriptor is 'k-major' or 'mn-major', not {operand.descriptor!r}")
    shape = shape_of(buffer)
    is_matrix = len(shape) == 2 and min(shape) > 1 and not operand.layout
    if not is_matrix or operand.lane_address or ir.dtypes.itemsize(buffer.dtype) != 2:
        raise ValueError("a descriptor is for a matrix of 16-bit cells, with no lane_address")


def _resolve(operand: Operand, buffer: ir.Buffer, lanes: int) -> Operand:
    """The same requirements with the defaults filled in, in a form that compares by value."""
    shape = shape_of(buffer)
    memory = _MEMORY if lanes == 1 else _MEMORY[:-1]  # lanes cannot see each other's local memory
    scopes = _strings(operand.scope) or (memory if buffer.scope == "global" else (buffer.scope,))
    is_fragment = len(scopes) == 1 and replace(buffer, scope=scopes[0]).is_fragment
    if not set(scopes) <= set(ir.SCOPES if is_fragment else memory):
        raise ValueError(f"the scope must be one fragment scope, or some of {', '.join(memory)}")
    if is_fragment and (lanes == 1 or operand.layout is None or operand.lane_address):
        raise ValueError(f"scope {scopes[0]!r} needs several lanes, a layout and no lane_address")
    if not is_fragment and operand.layout is not None:
        raise ValueError("only a fragment, in scope 'warp' or 'wmma.*', has a layout")
    if operand.within_chunk and not operand.lane_address:
        raise ValueError("within_chunk needs a lane_address")
    if operand.descriptor is not None:
        _check_descriptor(operand, buffer)
    for size in (operand.alignment, operand.stride_alignment):
        if type(size) is not int or not 0 < size <= _MAX_ALIGNMENT or size & (size - 1):
            raise ValueError(f"an alignment is a power of two up to {_MAX_ALIGNMENT}, not {size!r}")

    def multiples(given: int | Sequence[int]) -> tuple[int, ...]:
        least = shape if is_fragment else (1,) * len(shape)
        numbers = per_dimension(given, buffer) or least
        valid = all(type(n) is int and n > 0 and n % k == 0 for n, k in zip(numbers, least))
        if len(numbers) != len(shape) or not valid:
            raise ValueError(f"{numbers} must be positive multiples of {least}, one a dimension")
        return numbers

    layout, address = operand.layout, operand.lane_address
    if layout is not None and not isinstance(layout, str):
        layout = layouts.tabulate_layout(layout, shape, lanes)
    return replace(
        operand,
        scope=scopes,
        origin_multiple=multiples(operand.origin_multiple),
        shape_multiple=multiples(operand.shape_multiple),
        layout=layout,
        lane_address=address and layouts.tabulate_addresses(address, shape, lanes),
    )
