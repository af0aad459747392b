"""The block of each buffer that an iteration uses, for Triton, Pallas and CUDA tensor maps."""

from tirsched.tiles.description import describe
from tirsched.tiles.formula import Formula
from tirsched.tiles.pallas import PallasCall, PallasOperand
from tirsched.tiles.tensor_maps import TensorMap, tensor_map
from tirsched.tiles.tile import Irregularity, Tile, Tiles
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
    "describe",
    "tensor_map",
]
