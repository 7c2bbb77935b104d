"""Where NVIDIA's Triton needs another spelling of a primitive, or gets one wrong."""

from __future__ import annotations

from gems_core.plugin import Decline

KEEPS_SUBNORMALS_FROM = (3, 6)

RECIPROCAL = "rcp.approx.ftz.f32 $0, $1;"
SIGN_BITS = "shr.s32 $0, $1, 31;"
_SIGN = f"tl.inline_asm_elementwise({SIGN_BITS!r}, '=r,r', [{{0}}], tl.int32, True, 1)"

_OWN = {
    # A mask guards a load here, and a load stays wide under one that is uniform over each vector.
    "load": "tl.load({0} + tl.broadcast({1}, {2})[0], mask={2}, other={3})",
    # Triton's quickest division takes several times as many instructions.
    "fast_reciprocal.float32": f"tl.inline_asm_elementwise({RECIPROCAL!r}, '=r,r', [{{0}}], "
    "tl.int32, True, 1).to(tl.float32, bitcast=True)",
    # ptxas takes the result of its own `abs` to be positive, though that of the least int32 is not.
    "abs.int32": f"({{0}} ^ {_SIGN}) - {_SIGN}",
}
# Stock's random numbers are made with these very instructions.
_FAST = {f"fast_{name}.float32": f"libdevice.fast_{name}f({{0}})" for name in ("log", "sin", "cos")}
# Spelled so, both halves come from one instruction.
_PRODUCT = "({0}.to(tl.uint32, bitcast=True).to(tl.uint64) * {1}.to(tl.uint32, bitcast=True).to(tl.uint64))"
_HALVES = {"mulhi": f"({_PRODUCT} >> 32).to(tl.int32)", "mullo": f"{_PRODUCT}.to(tl.int32)"}
_THROUGH_LIBDEVICE = (
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh div erf erfc exp exp2 expm1 floor fmod hypot log "
    "log10 log1p log2 nearbyint pow rsqrt sin sinh sqrt tan tanh trunc"
)
_FLUSHES = Decline("before Triton 3.6, this float32 function flushes subnormals to zero")


def for_triton(version: tuple[int, int]) -> dict[str, str | Decline]:
    flushing = _THROUGH_LIBDEVICE.split() if version < KEEPS_SUBNORMALS_FROM else ()
    return {**_OWN, **_FAST, **_HALVES, **{f"{name}.float32": _FLUSHES for name in flushing}}
