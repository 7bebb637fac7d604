"""Which CPUs a kernel's machine code is for.

A run compiles for its own CPU. `tallylm compile` compiles for a level: a set of instructions that
many CPUs have.
"""

import platform
from functools import cache

import xxhash
from numba.core import codegen, config, registry

_V2 = {"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_X86_LEVELS = {"x86-64-v3": _V3, "x86-64-v2": _V2}


@cache
def supported_levels() -> list[str]:
    """LLVM's names for the levels that this CPU can run, the fastest first."""
    if config.CPU_NAME is not None or config.CPU_FEATURES is not None:
        return []  # the user has chosen the instructions
    features = {name[1:] for name in codegen.get_host_cpu_features().split(",") if name[:1] == "+"}
    return [*(level for level, needs in _X86_LEVELS.items() if needs <= features), "generic"]


def level_variables(level: str) -> dict[str, str]:
    """The environment in which Numba compiles for the level."""
    return {"NUMBA_CPU_NAME": level, "NUMBA_CPU_FEATURES": ""}


def target_name(cpu: str, features: str = "") -> str:
    """What sets apart the code for this CPU model or level, in the form of a file name."""
    suffix = "-" + xxhash.xxh3_64_hexdigest(features.encode()) if features else ""
    return f"{platform.machine()}-{cpu}{suffix}"


@cache
def own_target() -> str:
    """The name of what this process compiles for."""
    _, name, features = registry.cpu_target.target_context.codegen().magic_tuple()
    return target_name(name, features)


def use_portable_lanes() -> None:
    """Have `vector_types.py` take the width that it takes for a level, whatever this CPU has.

    It does so when the features are named. These are the ones that Numba would use anyway.
    """
    config.CPU_FEATURES = codegen.get_host_cpu_features()
