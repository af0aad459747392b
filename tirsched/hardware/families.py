"""The built-in intrinsics that belong together in one matrix multiplication."""

from __future__ import annotations

from tirsched.errors import ScheduleError
from tirsched.hardware.variants import Arrangement, Family, Variant


def family(
    using: str,
    dtype: str = "float16",
    *,
    accumulator: str | None = None,
    shape: tuple[int, int, int] | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    load_scope: str = "shared",
    store_scope: str = "global",
    store_dtype: str | None = None,
    arch: str | None = None,
    a_in_registers: bool = False,
    swapped: bool = False,
) -> Family:
    """The intrinsics for `C[i, j] += A[i, k] * B[k, j]` on "wmma", "mma", "wgmma" or "mfma".

    The transposed operands are `A[k, i]` and `B[j, k]`. By default floats accumulate in float32
    and integers in int32, and the store keeps that type. `arch` chooses among mfma instructions.
    With `a_in_registers`, wgmma takes A from a fragment, as the others always do. With
    `swapped`, mfma computes Cᵀ += Bᵀ Aᵀ, so that C lies in the lanes as the next product's A must.
    """
    from tirsched.hardware.builtin import mfma, mma, wgmma, wmma  # these load NumPy

    modules = {"wmma": wmma, "mma": mma, "mfma": mfma, "wgmma": wgmma}
    _choose("tirsched", "tensor cores", using, list(modules))
    variants: list[Variant] = list(modules[using].VARIANTS)
    if using == "mfma":
        arch = arch or "gfx942"
        _choose(using, "arch", arch, [name for variant in variants for name in variant.targets])
        variants = [variant for variant in variants if arch in variant.targets]
    if using == "wgmma" and shape and tuple(shape) not in [v.shape for v in variants]:
        raise ScheduleError(
            f"wgmma has no shape {shape!r}: choose (64, n, 16), with n a multiple of 8 up to 256"
        )
    wishes = {"dtype": dtype, "accumulator": accumulator, "shape": shape and tuple(shape)}
    for option, wish in wishes.items():
        if wish is not None:
            subject = using if option == "dtype" else f"{using} on {dtype}"
            _choose(subject, option, wish, [getattr(variant, option) for variant in variants])
            variants = [variant for variant in variants if getattr(variant, option) == wish]
    variant = variants[0]
    _choose(using, "load_scope", load_scope, list(modules[using].LOAD_SCOPES))
    _choose(using, "store_scope", store_scope, ["global", "shared", "shared.dyn"])
    store_dtype = store_dtype or variant.accumulator
    _choose(using, "store_dtype", store_dtype, modules[using].store_types(variant))
    _choose(using, "swapped", bool(swapped), [False, using == "mfma"])
    arrangement = Arrangement(
        bool(transpose_a),
        bool(transpose_b),
        load_scope,
        store_scope,
        store_dtype,
        bool(a_in_registers),
        bool(swapped),
    )
    return modules[using].names(variant, arrangement)


def _choose(subject: str, option: str, wish: object, choices: list) -> None:
    if wish not in choices:
        listed = ", ".join(map(repr, dict.fromkeys(choices)))
        raise ScheduleError(f"{subject} has no {option} {wish!r}: choose from {listed}")
