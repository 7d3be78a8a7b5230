"""The few instructions that TIR lacks, as LLVM functions that are inlined wherever they are called."""

from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder

from tvmrun.kernels.sizes import Expr, Size, as_expr
from tvmrun.kernels.target import Target

_SOURCE = """
define linkonce_odr i64 @tvmrun_load(i64 %at) alwaysinline {{
  %word = inttoptr i64 %at to ptr
  %value = load atomic i64, ptr %word seq_cst, align 8
  ret i64 %value
}}
define linkonce_odr i64 @tvmrun_add(i64 %at, i64 %amount) alwaysinline {{
  %word = inttoptr i64 %at to ptr
  %old = atomicrmw add ptr %word, i64 %amount seq_cst
  ret i64 %old
}}
define linkonce_odr i32 @tvmrun_call(i64 %at, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e) alwaysinline {{
  %function = inttoptr i64 %at to ptr
  call void %function(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e)
  ret i32 0
}}
define linkonce_odr i32 @tvmrun_evict() alwaysinline {{
  call void asm sideeffect "", "{clobbers}"()
  ret i32 0
}}
define linkonce_odr i64 @tvmrun_disguise(i64 %at) alwaysinline {{
  %same = call i64 asm "", "=r,0"(i64 %at) nounwind willreturn memory(none)
  ret i64 %same
}}
define linkonce_odr i64 @tvmrun_nonzero(<8 x i32> %words) alwaysinline {{
  %set = icmp ne <8 x i32> %words, zeroinitializer
  %bits = bitcast <8 x i1> %set to i8
  %word = zext i8 %bits to i64
  ret i64 %word
}}
define linkonce_odr i32 @tvmrun_pause() alwaysinline {{
  call void asm sideeffect "{pause}", ""()
  ret i32 0
}}
"""


class _Dialect(NamedTuple):
    vector_register: str
    pause: str


# Arm's own hint, `yield`, takes no time on most cores.
_DIALECTS = {"x86_64": _Dialect("xmm", "pause"), "aarch64": _Dialect("v", "isb")}


def source(target: Target) -> str:
    """What a module must import to use the functions below."""
    dialect = _DIALECTS[target.machine]
    clobbers = ",".join(f"~{{{dialect.vector_register}{number}}}" for number in range(target.registers))
    return _SOURCE.format(clobbers=clobbers, pause=dialect.pause)


def atomic_load(address: Expr) -> Expr:
    return tirx.call_extern("int64", "tvmrun_load", address)


def atomic_add(address: Expr, amount: int) -> Expr:
    """The value before."""
    return builder.bind(tirx.call_extern("int64", "tvmrun_add", address, tirx.IntImm("int64", amount)))


def call_at(address: Expr, *words: Size) -> None:
    """Call the function at an address with five words."""
    builder.evaluate(tirx.call_extern("int32", "tvmrun_call", address, *map(as_expr, words)))


def disguised(address: Expr) -> Expr:
    """The same address, which LLVM cannot see into. It costs no instruction."""
    return builder.bind(tirx.call_extern("int64", "tvmrun_disguise", address))


def nonzero_mask(words: Expr) -> Expr:
    """A bit for each of eight int32, in an int64."""
    return builder.bind(tirx.call_extern("int64", "tvmrun_nonzero", words))


def pause() -> None:
    """Rest for a few cycles between polls."""
    builder.evaluate(tirx.call_extern("int32", "tvmrun_pause"))


def evict_vectors() -> None:
    """Make LLVM hold nothing in vector registers here. It costs no instruction."""
    builder.evaluate(tirx.call_extern("int32", "tvmrun_evict"))
