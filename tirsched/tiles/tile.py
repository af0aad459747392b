"""What `Schedule.tiles` returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tirsched.tiles.formula import Number, substitute
from tirsched.tiles.pallas import PallasCall, call
from tirsched.tiles.strided import Extent, Nest, StridedBlock, position
from tirsched.tiles.tensor_maps import TensorMap, for_tile
from tirsched.tiles.triton import TritonAccess, access


@dataclass(frozen=True, repr=False)
class Tile(StridedBlock):
    """A block of a strided view of a buffer. Everything is counted in elements.

    Where `guard` holds, an iteration touches the element at `base + sum(index * strides)` for each
    index from `offsets` up to `offsets + block_shape` that lies inside `shape`, and no other. If
    the access is `irregular`, the block only encloses its cells.

    A number is an int, or a `Formula` of the enclosing loops and the sizes.
    """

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
        return access(self, using)

    def tensor_map(self, swizzle: int = 0) -> TensorMap:
        """A CUDA tensor map, and the copies that move this tile. `swizzle` is in bytes."""
        return for_tile(self, swizzle)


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
        sizes = self._nest.checked(sizes, loops=False)
        return call([tile.at(**sizes) for tile in self._tiles], self._nest, sizes)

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
