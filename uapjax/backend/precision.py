"""The values of the `precision` setting, and the passes that each one runs in bfloat16."""

import functools
from pathlib import Path
from typing import NamedTuple


class ReducedPrecision(NamedTuple):
    """Whether each pass may use bfloat16. Matrix products always accumulate in float32."""

    forward: bool
    backward: bool


PRECISIONS = {
    "float32": ReducedPrecision(forward=False, backward=False),
    "mixed": ReducedPrecision(forward=False, backward=True),
    "fast": ReducedPrecision(forward=True, backward=True),
}


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions.

    Without them XLA converts the operands back to float32, so bfloat16 is only slower.
    """
    cpuinfo_path = Path("/proc/cpuinfo")
    tokens = cpuinfo_path.read_text().split() if cpuinfo_path.exists() else ()
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(tokens)
