"""Statements. They compare by identity; `equality.py` compares them by structure."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tirsched.ir.expr import TRUE, Buffer, Expr, Var

LoopKind: TypeAlias = Literal["serial", "parallel", "vectorized", "unrolled", "bound"]
AxisKind: TypeAlias = Literal["spatial", "reduce", "opaque"]
AttributeValue: TypeAlias = "bool | int | float | str | tuple[AttributeValue, ...]"
Attributes: TypeAlias = tuple[tuple[str, AttributeValue], ...]

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
VIRTUAL_AXES = ("vthread", "vthread.x", "vthread.y", "vthread.z")


@dataclass(frozen=True, slots=True)
class Location:
    """Where the user wrote something. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    text: str  # that line, stripped


@dataclass(frozen=True, slots=True)
class Claim:
    """Says which value of the reference program a store computes.

    Rewrites carry claims along like any other expression. The checker proves each one and believes
    none. They are not printed, and take no part in equality.
    """

    definition: int
    name: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Store:
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr  # of the buffer's type
    location: Location | None = None
    claim: Claim | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Let:
    """Evaluates `value` once and names it for the rest of the enclosing body."""

    var: Var
    value: Expr
    location: Location | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Allocate:
    """Fresh, uninitialised scratch for the rest of the enclosing body."""

    buffer: Buffer
    location: Location | None = None
    pool_offset: int | None = None  # placed shared buffers: bytes into the kernel's shared memory


@dataclass(frozen=True, slots=True, eq=False)
class For:
    """Runs `var` over `start`, ..., `start + extent - 1`. The variable identifies the loop."""

    var: Var
    start: Expr
    extent: Expr
    body: Body
    kind: LoopKind = "serial"
    thread: str | None = None  # the axis of a bound loop
    annotations: Attributes = ()
    location: Location | None = None


@dataclass(frozen=True, slots=True, eq=False)
class If:
    condition: Expr
    body: Body
    otherwise: Body = ()
    location: Location | None = None


@dataclass(frozen=True, slots=True)
class Axis:
    """A block iterator, its declared range and the value that the enclosing loops give it."""

    var: Var
    kind: AxisKind
    start: Expr
    extent: Expr
    binding: Expr


@dataclass(frozen=True, slots=True)
class BufferRegion:
    """A box in `T.reads` or `T.writes`."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """Where `guard` holds, binds the axes, runs `init` if every reduce axis is at its start, and
    runs `body`. Allocations that lead the body are visible in `init` too.
    """

    name: str
    axes: tuple[Axis, ...]
    body: Body
    init: Body = ()
    guard: Expr = TRUE  # over the enclosing variables, not the axes
    reads: tuple[BufferRegion, ...] | None = None  # as declared; accesses come from the body
    writes: tuple[BufferRegion, ...] | None = None
    annotations: Attributes = ()
    intrinsic: str | None = None  # what `body` is tensorized with; it keeps its meaning
    location: Location | None = None
    identity: object = field(default_factory=object)  # survives `dataclasses.replace`


# The statements below occur only in placed programs, which have no blocks and no bound loops.


@dataclass(frozen=True, slots=True)
class LaunchAxis:
    var: Var
    thread: str
    extent: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Launch:
    """A GPU kernel: every thread of every thread block runs `body`.

    Axes come in the order blockIdx.z, y, x, threadIdx.z, y, x, and an absent one has extent 1. A
    warp is `warp_size` consecutive threads, counting along x first. A buffer allocated in the body
    belongs to the thread block if it is shared, to the warp if it is a fragment, and otherwise to
    the thread.
    """

    axes: tuple[LaunchAxis, ...]
    body: Body
    warp_size: int = 32


@dataclass(frozen=True, slots=True, eq=False)
class Barrier:
    """Every thread of the thread block, or of the warp, waits for the others' memory accesses."""

    scope: Literal["block", "warp"] = "block"


@dataclass(frozen=True, slots=True, eq=False)
class ThreadReduce:
    """Gives every thread, in `result[0]`, the combination by `op` of `partial[0]` over the threads
    that differ from it only along `threads`.

    The whole thread block must reach it together. It orders no other memory access.
    """

    result: Buffer
    partial: Buffer
    op: str  # a Binary operator: + * min max and or & | ^
    threads: tuple[str, ...]
    location: Location | None = None
    claim: Claim | None = None  # its name continues with the combined thread's index


@dataclass(frozen=True, slots=True)
class Tile:
    """An intrinsic's operand: dimension `d` of the operand runs along dimension `dims[d]` of
    `buffer`, from `origin`. A dimension of extent one may run along None.
    """

    buffer: Buffer
    origin: tuple[Expr, ...]
    dims: tuple[int | None, ...]


@dataclass(frozen=True, slots=True, eq=False)
class IntrinsicCall:
    """Runs the registered intrinsic, with one tile for each parameter of its meaning.

    All the lanes of a collective intrinsic must reach it together, with the same tiles.
    """

    intrinsic: str
    tiles: tuple[Tile, ...]
    location: Location | None = None
    # One for each store of the meaning, over the meaning's own loop variables too.
    claims: tuple[Claim | None, ...] = ()


Stmt: TypeAlias = (
    Store | Let | Allocate | For | If | Block | Launch | Barrier | ThreadReduce | IntrinsicCall
)
Body: TypeAlias = tuple[Stmt, ...]
