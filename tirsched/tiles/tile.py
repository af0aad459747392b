"""What `Schedule.tiles` returns."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from tirsched.errors import ScheduleError
from tirsched.ir.expr_printer import tuple_text
from tirsched.tiles.formula import Number, names_in, substitute

if TYPE_CHECKING:
    from tirsched.tiles.pallas import PallasCall
    from tirsched.tiles.tensor_maps import TensorMap
    from tirsched.tiles.triton import TritonAccess


@dataclass(frozen=True)
class Irregularity:
    """Why an access has no strided form."""

    dimension: int | None  # of the buffer; None if no one dimension is the cause
    kind: str  # indirect, modular, nonlinear, triangular, gaps, conditional or undecided
    reason: str

    def __str__(self) -> str:
        where = "" if self.dimension is None else f"dimension {self.dimension}: "
        return where + self.reason


class Nest(NamedTuple):
    loops: Mapping[str, tuple[Number, Number] | None]  # start and extent, where they are affine
    sizes: Mapping[str, int]  # the least value of each

    def varies(self, *numbers: Number) -> bool:
        """Whether any of them depends on a loop."""
        return any(name in self.loops for name in names_in(numbers))

    def checked(self, values: Mapping[str, int], *, loops: bool) -> dict[str, int]:
        known = [*self.loops, *self.sizes] if loops else list(self.sizes)
        checked = {}
        for name, value in values.items():
            if name not in known:
                what = "loop or size" if loops else "size"
                raise TypeError(f"there is no {what} {name!r}; give {', '.join(known) or 'none'}")
            try:
                checked[name] = operator.index(value)
            except TypeError:
                raise TypeError(f"{name} must be an integer, not {value!r}") from None
            if name in self.sizes and value < self.sizes[name]:
                raise ValueError(f"{name} must be at least {self.sizes[name]}, not {value}")
        return checked


class Extent(NamedTuple):
    """Along one of the buffer's own dimensions: the indices from `start`, in `low..stop - 1`."""

    size: Number
    start: Number
    length: Number
    step: Number
    low: Number
    stop: Number


class Backing(NamedTuple):
    """What the consumers need to know about the buffer behind a view."""

    name: str  # as the user wrote it
    extents: tuple[Extent, ...]
    is_dense: bool
    is_private: bool  # allocated inside a loop
    is_input: bool  # read before the loops write it
    starts_outside: tuple[int, ...]  # the dimensions of the view whose offset may be negative
    nest: Nest


@dataclass(frozen=True, repr=False)
class Tile:
    """A block of a strided view of a buffer. Everything is counted in elements.

    Where `guard` holds, an iteration touches the element at `base + sum(index * strides)` for each
    index from `offsets` up to `offsets + block_shape` that lies inside `shape`, and no other. If
    the access is `irregular`, the block only encloses its cells.

    A number is an int, or a `Formula` of the enclosing loops and the sizes.
    """

    buffer: str
    dtype: str
    reads: bool
    writes: bool
    base: Number
    shape: tuple[Number, ...]
    strides: tuple[Number, ...]
    block_shape: tuple[Number, ...]
    offsets: tuple[Number, ...]
    boundary_check: tuple[int, ...]  # the dimensions in which the block may pass an edge
    guard: Number
    irregular: tuple[Irregularity, ...]
    _backing: Backing = field(compare=False)

    def at(self, /, **values: int) -> Tile:
        """This tile with values for some of the loops and sizes."""
        values = self._backing.nest.checked(values, loops=True)

        def each(numbers: Iterable[Number]) -> tuple[Number, ...]:
            return tuple(substitute(number, values) for number in numbers)

        extents = tuple(Extent(*each(extent)) for extent in self._backing.extents)
        return replace(
            self,
            base=substitute(self.base, values),
            shape=each(self.shape),
            strides=each(self.strides),
            block_shape=each(self.block_shape),
            offsets=each(self.offsets),
            guard=substitute(self.guard, values),
            _backing=self._backing._replace(extents=extents),
        )

    def triton(self, using: str | None = None) -> TritonAccess:
        """How to load and store it with a "descriptor", a "block_ptr" or "pointers".

        The default is a descriptor if one is sure to serve every iteration, and else pointers.
        """
        from tirsched.tiles.triton import access

        return access(self, using)

    def tensor_map(self, swizzle: int = 0) -> TensorMap:
        """A CUDA tensor map, and the copies that move this tile. `swizzle` is in bytes."""
        from tirsched.tiles.tensor_maps import for_tile

        return for_tile(self, swizzle)

    def __repr__(self) -> str:
        verb = " and ".join(["reads"] * self.reads + ["writes"] * self.writes)
        parts = [
            f"block {self.block_shape} at {self.offsets} of {self.dtype} {self.shape}",
            f"strides {self.strides}",
        ]
        parts += [f"base {self.base}"] * (self.base != 0)
        parts += [f"check {tuple_text(map(str, self.boundary_check))}"] * bool(self.boundary_check)
        parts += [f"if {self.guard}"] * (self.guard is not True)
        parts += [f"irregular ({irregularity})" for irregularity in self.irregular]
        return f"<{verb} {self.buffer}: {', '.join(parts)}>"


class Tiles:
    """The tiles of one iteration. Iterating gives them all, the parameters' first.

    `tiles["A"]` is the tile of a buffer that has one. `tiles["A", 1]` picks among several.
    """

    def __init__(self, tiles: Iterable[Tile], nest: Nest) -> None:
        self._tiles, self._nest = tuple(tiles), nest

    @property
    def loops(self) -> tuple[str, ...]:
        """The names of the loop and of those around it, outermost first."""
        return tuple(self._nest.loops)

    def pallas(self, /, **sizes: int) -> PallasCall:
        """A grid over these loops and a `BlockSpec` for each buffer. Needs JAX."""
        from tirsched.tiles.pallas import call

        return call(self._tiles, self._nest, self._nest.checked(sizes, loops=False))

    def __getitem__(self, key: str | tuple[str, int]) -> Tile:
        return self._tiles[position(self._tiles, key)]

    def __contains__(self, name: object) -> bool:
        return any(name in (tile.buffer, tile._backing.name) for tile in self._tiles)

    def __iter__(self) -> Iterator[Tile]:
        return iter(self._tiles)

    def __len__(self) -> int:
        return len(self._tiles)

    def __repr__(self) -> str:
        lines = (f"  {repr(tile)[1:-1]}" for tile in self._tiles)
        return "\n".join([f"Tiles for each ({', '.join(self.loops)}):", *lines])


# These are functions, so that they are no part of what users get.


def backing_of(tile: Tile) -> Backing:
    return tile._backing


def merged(tiles: Iterable[Tile]) -> list[Tile]:
    """A read and a write of the same cells become one tile."""
    by_cells: dict[Tile, Tile] = {}
    for tile in tiles:
        cells = replace(tile, reads=False, writes=False)
        other = by_cells.get(cells, tile)
        is_input = tile._backing.is_input or other._backing.is_input
        by_cells[cells] = replace(
            other,
            reads=tile.reads or other.reads,
            writes=tile.writes or other.writes,
            _backing=other._backing._replace(is_input=is_input),
        )
    return list(by_cells.values())


def fixed_block(tile: Tile, consumer: str) -> tuple[int, ...]:
    """The block's shape, for a consumer that needs it regular and constant."""
    if tile.irregular:
        reasons = "; ".join(map(str, tile.irregular))
        raise ScheduleError(
            f"{tile.buffer} has no strided form, so it needs plain pointers: {reasons}"
        )
    if names := names_in(tile.block_shape):
        raise ScheduleError(
            f"{consumer} needs a constant block, but that of {tile.buffer} is "
            f"{tile.block_shape}; split the loop, or call at({names[0]}=...)"
        )
    return tuple(size for size in tile.block_shape if isinstance(size, int))


def position(tiles: Sequence[Tile], key: str | tuple[str, int]) -> int:
    """Which tile a key means. A buffer answers to its printed name and to its own."""
    name, which = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
    found = [n for n, tile in enumerate(tiles) if tile.buffer == name]
    found = found or [n for n, tile in enumerate(tiles) if tile._backing.name == name]
    if not found:
        names = ", ".join(dict.fromkeys(tile.buffer for tile in tiles)) or "none"
        raise KeyError(f"the loop touches no buffer {name!r}; it touches {names}")
    if which is None and len(found) == 1:
        return found[0]
    if isinstance(which, int) and -len(found) <= which < len(found):
        return found[which]
    choices = "; ".join(f"[{name!r}, {n}] {tiles[at]}" for n, at in enumerate(found))
    raise KeyError(f"choose among the tiles of {name}: {choices}")
