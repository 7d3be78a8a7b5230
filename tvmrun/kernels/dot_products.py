"""x86's products of the bytes or halves in each 32-bit word, and their meaning in plain instructions.

Where adding to the total is an instruction of its own, the sum is opaque. Otherwise LLVM would regroup a
tile's additions, and spill.
"""

from collections.abc import Mapping, Sequence

from tvm import tirx

from tvmrun.kernels import tir
from tvmrun.kernels.sizes import Expr
from tvmrun.kernels.target import Target

# By words in a vector: the feature that it needs, and LLVM's name.
_OF_HALVES = {
    4: ("sse4_1", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddw.d.512"),
}
_OF_BYTES = {
    4: ("ssse3", "ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "avx2.pmadd.ub.sw"),
    16: ("avx512bw", "avx512.pmaddubs.w.512"),
}
_ROUNDED = {8: ("avx2", "avx2.pmul.hr.sw"), 16: ("avx512bw", "avx512.pmul.hr.sw.512")}
_SHUFFLES = {
    4: ("ssse3", "ssse3.pshuf.b.128"),
    8: ("avx2", "avx2.pshuf.b"),
    16: ("avx512bw", "avx512.pshuf.b.512"),
}


def has_dot_products(target: Target) -> bool:
    return any("vnni" in name for name in target.extensions)


def _native(names: Mapping[int, tuple[str, str]], target: Target, lanes: int) -> str | None:
    feature, name = names[lanes]
    return f"llvm.x86.{name}" if feature in target.features else None


def _parts_of(words: Expr, parts: int) -> Expr:
    return tirx.reinterpret(f"int{32 // parts}x{parts * tir.lanes_of(words)}", words)


def halves_of(words: Expr, dtype: str = "uint16") -> Expr:
    """Unsigned by default, since TVM tells LLVM that signed sums never wrap."""
    return tirx.reinterpret(f"{dtype}x{2 * tir.lanes_of(words)}", words)


def words_of(halves: Expr) -> Expr:
    return tirx.reinterpret(f"int32x{tir.lanes_of(halves) // 2}", halves)


def interleaved(pair: Sequence[Expr], upper: int) -> Expr:
    """Words that each hold a half from both, out of the lower or upper part of every 128 bits."""
    count = 2 * tir.lanes_of(pair[0])
    order = [at // 4 * 8 + upper * 4 + at % 4 + side for at in range(count // 2) for side in (0, count)]
    return words_of(tirx.Shuffle(list(map(halves_of, pair)), order))


def widest_shuffle(target: Target) -> int:
    """In bytes."""
    return 4 * max((words for words in _SHUFFLES if _native(_SHUFFLES, target, words)), default=4)


def shuffled_bytes(values: Expr, order: Expr) -> Expr:
    """Within every 128 bits, the int8 in that order. A negative index gives zero."""
    return tir.intrinsic(f"x86.{_SHUFFLES[tir.lanes_of(values) // 4][1]}", values, order)


def permuted(halves: Expr, order: Expr) -> Expr:
    """Eight halves, with their bytes in that order."""
    return tirx.reinterpret(
        halves.ty, shuffled_bytes(*(tirx.reinterpret("int8x16", x) for x in (halves, order)))
    )


def byte_of(words: Expr, odd: int, dtype: str) -> Expr:
    """The words, with one byte of each half widened to fill it as `dtype`."""
    halves = halves_of(words, dtype)
    eight = tir.like(halves, 8)
    return words_of((halves if odd else halves << eight) >> eight)


def add_products_of_halves(total: Expr, *pair: Expr) -> Expr:
    """In plain instructions."""
    a, b = (tir.reinterpret(words, "int32") for words in pair)
    return total + ((a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16))


def add_products(target: Target, parts: int, total: Expr, *pair: Expr) -> Expr:
    """To each word, those of its two or four parts. A left byte is unsigned; all else is signed."""
    lanes, operands = tir.lanes_of(total), [_parts_of(words, parts) for words in pair]
    if has_dot_products(target):
        name = f"llvm.x86.avx512.vpdp{'busd' if parts == 4 else 'wssd'}.{32 * lanes}"
        return tirx.call_llvm_pure_intrin(total.ty, name, total, *operands)
    if parts == 4:
        for odd in range(2):
            left, right = (
                byte_of(words, odd, kind) for words, kind in zip(pair, ("uint16", "int16"), strict=True)
            )
            total = add_products(target, 2, total, left, right)
        return total
    if native := _native(_OF_HALVES, target, lanes):
        return tir.opaque(total + tirx.call_llvm_pure_intrin(total.ty, native, *operands))
    return add_products_of_halves(total, *pair)


def add_halves(target: Target, total: Expr, halves: Expr) -> Expr:
    """To each word, its two signed halves."""
    return add_products(target, 2, total, halves, tir.like(total, 0x10001))


def add_rounded_products(target: Target, total: Expr, *pair: Expr) -> Expr:
    """To each half of a word, the nearest integer to the product of its signed halves over 2^15."""
    lanes, (left, right) = tir.lanes_of(total), (_parts_of(words, 2) for words in pair)
    if lanes in _ROUNDED and (native := _native(_ROUNDED, target, lanes)):
        products = tirx.call_llvm_pure_intrin(halves_of(total).ty, native, left, right)
    else:
        products = tir.cast((tir.cast(left, "int32") * tir.cast(right, "int32") + (1 << 14)) >> 15, "uint16")
    return tir.opaque(words_of(halves_of(total) + products))


def add_byte_pairs(target: Target, total: Expr, left: Expr, right: Expr) -> Expr:
    """To each half of a word, the products of its two bytes. Their sum must fit; the total may wrap."""
    if native := _native(_OF_BYTES, target, tir.lanes_of(total)):
        pairs = tirx.call_llvm_pure_intrin(
            halves_of(total).ty, native, _parts_of(left, 4), _parts_of(right, 4)
        )
    else:
        even, odd = (
            halves_of(byte_of(left, at, "uint16")) * halves_of(byte_of(right, at, "int16")) for at in range(2)
        )
        pairs = even + odd
    return tir.opaque(words_of(halves_of(total) + pairs))
