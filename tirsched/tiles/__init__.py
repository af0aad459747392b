"""The block of each buffer that an iteration uses, for Triton, Pallas and CUDA tensor maps.

`__all__` lists the public names. `describe` serves `Schedule.tiles`.
"""

from tirsched.tiles.description import describe as describe
from tirsched.tiles.formula import Formula
from tirsched.tiles.pallas import PallasCall, PallasOperand
from tirsched.tiles.strided import Irregularity
from tirsched.tiles.tensor_maps import TensorMap, tensor_map
from tirsched.tiles.tile import Tile, Tiles
from tirsched.tiles.triton import TritonAccess

__all__ = [
    "Formula",
    "Irregularity",
    "PallasCall",
    "PallasOperand",
    "TensorMap",
    "Tile",
    "Tiles",
    "TritonAccess",
    "tensor_map",
]
