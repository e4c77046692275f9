"""The instructions that draw random numbers, and those that hold the generator's state."""

from typing import Any

from localneuron import differences
from localneuron.frontends.nki.toplevel import dtypes
from localneuron.frontends.nki.toplevel.isa import enums
from localneuron.frontends.nki.toplevel.isa.operands import Call
from localneuron.frontends.nki.toplevel.tracing import NkiInstruction
from localneuron.kernels.ir import GPSIMD, SBUF, VECTOR, Access

differences.Harmless(
    "A kernel's random numbers have the device's distribution and repeat with their seed, but are not its "
    "stream. A core's engines share one generator."
)
_STATE_WORDS = {GPSIMD: 6, VECTOR: 24}


def rng(dst: Any, engine: Any = enums.engine.vector, name: str | None = None) -> NkiInstruction:
    """Fill an integer tile with random bits."""
    call = Call("rng")
    to = call.typed("dst", call.tile("dst", dst), dtypes.INTEGERS)
    if (chosen := call.engine(engine, VECTOR, _STATE_WORDS, to)) == GPSIMD:
        call.trace.require_gen3("rng on the GpSimd engine")
    return call.trace.emit("random_bits", chosen, (to,))


def rand2(dst: Any, min: Any, max: Any, name: str | None = None) -> NkiInstruction:
    """Fill a tile with uniform numbers from `min` to `max`."""
    call = Call("rand2")
    call.trace.require_gen4(call.api)
    low, high = call.vector("min", min, to := call.tile("dst", dst)), call.vector("max", max, to)
    if Access not in (type(low), type(high)) and low >= high:
        call.fail("min must be less than max", "Swap them.", min=low, max=high)
    return call.trace.emit("uniform", VECTOR, (to,), (low, high))


def dropout(dst: Any, data: Any, prob: Any, name: str | None = None) -> NkiInstruction:
    """Replace each element by zero with the probability `prob`."""
    call = Call("dropout")
    call.same_type("data", x := call.like("data", data, to := call.tile("dst", dst)), to)
    chance = call.vector("prob", prob, to, dtypes.FLOATS if x.dtype in dtypes.FLOATS else ("f32",))
    return call.trace.emit(call.api, VECTOR, (to,), (x, chance))


def set_rng_seed(src_seeds: Any, name: str | None = None) -> NkiInstruction:
    call = Call("set_rng_seed")
    seed = call.typed("src_seeds", call.sized("src_seeds", src_seeds, 1, 1), ("i32", "ui32", "f32"))
    return call.trace.emit("seed", VECTOR, (), (seed._replace(dtype="ui32"),))


def _state(call: Call, name: str, tile: Any, engine: Any, space: str | None) -> tuple[Access, str]:
    call.trace.require_gen3(call.api)
    x = call.typed(name, call.tile(name, tile, space), ("ui32",))
    if (chosen := call.engine(engine, GPSIMD, _STATE_WORDS, x)) == VECTOR:
        call.trace.require_gen4(f"{call.api} on the vector engine")
    return call.sized(name, tile, x.shape[0], _STATE_WORDS[chosen]), chosen


def rand_set_state(src_seeds: Any, engine: Any = enums.engine.gpsimd, name: str | None = None) -> Any:
    seeds, chosen = _state(call := Call("rand_set_state"), "src_seeds", src_seeds, engine, SBUF)
    return call.trace.emit("set_random_state", chosen, (), (seeds,))


def rand_get_state(dst: Any, engine: Any = enums.engine.gpsimd, name: str | None = None) -> Any:
    to, chosen = _state(call := Call("rand_get_state"), "dst", dst, engine, None)
    return call.trace.emit("random_state", chosen, (to,))
