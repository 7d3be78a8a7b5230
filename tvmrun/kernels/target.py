"""The instruction sets that kernels are built for."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvmrun.errors import Error
from tvmrun.host import cpu


@dataclass(frozen=True)
class Target:
    """What a template needs to know of a processor to size its tiles."""

    name: str
    machine: str
    llvm_cpu: str
    features: tuple[str, ...]
    lanes: int  # floats in a vector register
    registers: int
    l2_bytes: int
    paired_speed: float = 0.7  # of the paired inner product, against the plain one
    integer_share: float = 1.0  # of the pipes that multiply floats, that multiply integers too
    extensions: tuple[str, ...] = ()  # beyond `llvm_cpu`, as LLVM spells them
    suits: str = ""  # the family of CPUs that loads it, where a variant for any CPU comes after it
    gpu: str = ""  # the architecture of the GPU that runs its stages; the other fields are then the host's
    teams: bool = False  # whether it takes a GPU's schedules, which a CPU can run too


_V2 = ("cx16", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_CUDA = re.compile(r"cuda:(sm_[1-9]\d{1,2})")

# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, lanes=16, registers=32, l2_bytes=1 << 20),
        Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, lanes=8, registers=16, l2_bytes=1 << 19),
        Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, lanes=4, registers=16, l2_bytes=1 << 18),
        Target("aarch64", "aarch64", "generic", cpu.ARM_BASELINE, lanes=4, registers=32, l2_bytes=1 << 19),
    )
}


def _paired_speed(target: Target) -> float:
    """AMD's Zen adds on pipes that do not multiply; the gain needs 32 registers."""
    vendor, _, family = cpu.family().partition("-")
    gains = target.name == "x86-64-v4" and vendor == "AuthenticAMD" and int(family) >= 26
    return 1.25 if gains else target.paired_speed


def host_target() -> Target:
    for target in TARGETS.values():
        if target.machine == platform.machine() and cpu.features().issuperset(target.features):
            return replace(target, paired_speed=_paired_speed(target))
    raise Error(f"this CPU ({cpu.name()}) has none of the instruction sets {', '.join(TARGETS)}")


def for_integers(target: Target) -> Target:
    """With what this CPU's integer products need and how fast they are, if the target is this CPU's own."""
    if cpu.family() == "AuthenticAMD-23":  # Zen 1 and 2
        return replace(target, integer_share=0.5)
    feature = {"x86-64-v4": "avx512_vnni", "x86-64-v3": "avx_vnni"}.get(target.name)
    if feature is None or feature not in cpu.features():
        return target
    # Without the second, LLVM splits a 16-bit dot product into a multiplication and an addition.
    extensions = (feature.replace("_", ""), "fast-dpwssd")
    return replace(target, features=(*target.features, feature), extensions=extensions)


def cuda_target(architecture: str) -> Target:
    """For a host of this machine's kind."""
    plainest = [target for target in TARGETS.values() if target.machine == platform.machine()][-1]
    return replace(plainest, name=f"cuda:{architecture}", gpu=architecture, teams=True)


def named_targets(names: str | Sequence[str]) -> list[Target]:
    """Best first. Each assumes nothing of a processor but its instruction set.

    Where this CPU gains from more than that, a twin for its family comes just before.
    """
    wanted = {name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)}
    gpus = {match[1] for name in wanted if (match := _CUDA.fullmatch(name))}
    targets = [cuda_target(name) for name in sorted(gpus, key=lambda name: (len(name), name), reverse=True)]
    targets += [target for name, target in TARGETS.items() if name in wanted]
    if not wanted or len(targets) != len(wanted):
        choices = f"{', '.join(TARGETS)}, and cuda:sm_90 or its like"
        raise Error(f"{names!r} is not a list of targets; choose among {choices}")
    host = host_target()
    if (generic := TARGETS[host.name]) != host and generic in targets:
        targets.insert(targets.index(generic), replace(host, suits=cpu.family()))
    return targets
