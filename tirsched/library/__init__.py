"""Short schedules made of public primitives, to use as they are or to continue from."""

from tirsched.library.matmul import matmul

__all__ = ["matmul"]
