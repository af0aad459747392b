"""The part of `ir.layout` that `instructions` uses."""

from tirsched.ir.layout import strides

__all__ = ["strides"]
