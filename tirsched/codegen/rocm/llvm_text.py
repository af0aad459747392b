"""Writes a branch-free LLVM function on doubles, as Python's operators act on its values."""

from __future__ import annotations

import inspect
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

Operand: TypeAlias = "Register | float"


@dataclass
class Function:
    lines: list[str] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)

    def emit(self, kind: str, instruction: str) -> Register:
        result = Register(self, kind, f"%v{len(self.lines)}")
        self.lines.append(f"{result.name} = {instruction}")
        return result


def define(symbol: str, compute: Callable[..., Register]) -> str:
    """A module in which `symbol` does to its arguments what `compute` does to registers."""
    function = Function()
    params = [Register(function, "double", f"%{p}") for p in inspect.signature(compute).parameters]
    result = compute(*params)
    body = "".join(f"  {line}\n" for line in [*function.lines, f"ret {result}"])
    header = f"define linkonce_odr double @{symbol}({', '.join(map(str, params))}) nounwind"
    return "\n".join([*function.constants, f"{header} {{\n{body}}}\n"])


@dataclass(frozen=True, eq=False)
class Register:
    """Arithmetic and comparisons are for doubles, and `&` and `|` for conditions."""

    function: Function
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def _like(self, operand: Operand) -> Register:
        if isinstance(operand, Register):
            return operand
        is_float = self.kind == "double"
        text = f"0x{struct.pack('>d', operand).hex()}" if is_float else str(operand)
        return Register(self.function, self.kind, text)

    def apply(self, opcode: str, other: Operand) -> Register:
        kind = "i1" if opcode.startswith(("fcmp", "icmp")) else self.kind
        return self.function.emit(kind, f"{opcode} {self}, {self._like(other).name}")

    def cast(self, opcode: str, kind: str) -> Register:
        return self.function.emit(kind, f"{opcode} {self} to {kind}")

    def call(self, intrinsic: str, *others: Operand, kind: str = "double") -> Register:
        args = ", ".join(map(str, (self, *map(self._like, others))))
        return self.function.emit(kind, f"call {kind} @llvm.{intrinsic}({args})")

    def choose(self, then: Operand, otherwise: Operand) -> Register:
        """Between doubles, by this condition."""
        like = Register(self.function, "double", "")._like
        return self.function.emit("double", f"select {self}, {like(then)}, {like(otherwise)}")

    def fma(self, factor: Operand, term: Operand) -> Register:
        return self.call("fma.f64", factor, term)

    def sqrt(self) -> Register:
        return self.call("sqrt.f64")

    def with_sign_of(self, other: Register) -> Register:
        return self.call("copysign.f64", other)

    def whole(self, kind: str = "i32") -> Register:
        """Saturates, so that a NaN is no poison."""
        return self.call(f"fptosi.sat.{kind}.f64", kind=kind)

    def scaled(self, exponent: Register) -> Register:
        """Times two to the power of a whole double."""
        return self.call("ldexp.f64.i32", exponent.whole())

    def frexp(self) -> tuple[Register, Register]:
        """A fraction from 1/2 up to 1, and an exponent, both doubles."""
        pair, emit = self.call("frexp.f64.i32", kind="{double, i32}"), self.function.emit
        exponent = emit("i32", f"extractvalue {pair}, 1").cast("sitofp", "double")
        return emit("double", f"extractvalue {pair}, 0"), exponent

    def equals(self, other: Operand) -> Register:
        return self.apply("fcmp oeq", other)

    def differs(self, other: Operand) -> Register:
        """True if either is a NaN."""
        return self.apply("fcmp une", other)

    def __add__(self, other: Operand) -> Register:
        return self.apply("fadd", other)

    def __sub__(self, other: Operand) -> Register:
        return self.apply("fsub", other)

    def __mul__(self, other: Operand) -> Register:
        return self.apply("fmul", other)

    def __truediv__(self, other: Operand) -> Register:
        return self.apply("fdiv", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Register:
        return self._like(other) - self

    def __rtruediv__(self, other: float) -> Register:
        return self._like(other) / self

    def __neg__(self) -> Register:
        return self.function.emit(self.kind, f"fneg {self}")

    def __abs__(self) -> Register:
        return self.call("fabs.f64")

    def __lt__(self, other: Operand) -> Register:
        return self.apply("fcmp olt", other)

    def __gt__(self, other: Operand) -> Register:
        return self.apply("fcmp ogt", other)

    def __and__(self, other: Register) -> Register:
        return self.apply("and", other)

    def __or__(self, other: Register) -> Register:
        return self.apply("or", other)
