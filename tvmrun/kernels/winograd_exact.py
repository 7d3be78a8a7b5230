"""Winograd's method on a quantised tensor, in integers, with the very sums of a direct convolution.

With whole points, the transforms of bytes and of weights fit 16 bits. Products and their transform then wrap
round in 32, and give a small multiple of each sum. Its odd factor has an inverse there, and a shift takes off
the rest; so a sum is right if it fits the bits that are left.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmrun.kernels import tir
from tvmrun.kernels.arithmetic import Matrices
from tvmrun.kernels.arrays import Lanes, for_lanes
from tvmrun.kernels.sizes import Expr
from tvmrun.kernels.toom_cook import WHOLE_POINTS, Algorithm, algorithm
from tvmrun.kernels.winograd import Winograd
from tvmrun.kernels.winograd_form import Form

LARGEST_BYTE = 255


def _factors(algorithms: Sequence[Algorithm]) -> tuple[int, int]:
    """Of the multiple that they give: the odd one, and the number of twos."""
    multiple = math.prod(each.multiple for each in algorithms)
    twos = (multiple & -multiple).bit_length() - 1
    return multiple >> twos, twos


def exact_patches(form: Form, weights: Matrices) -> list[tuple[int, int]]:
    """Those that no image can make overflow. The weights are [depth, filter]."""
    largest_weight = np.abs(weights).max(initial=0)
    largest_sum = LARGEST_BYTE * max(np.maximum(x, 0).sum(0).max(initial=0) for x in (weights, -weights))

    def fits(patch: Sequence[int]) -> bool:
        both = [algorithm(*sizes, True) for sizes in zip(patch, form.taps, strict=True)]
        gain = math.prod(np.abs(each.evaluation * each.scales[:, None]).sum(1).max() for each in both)
        return bool(gain * largest_weight < 1 << 15 and largest_sum < 1 << 31 - _factors(both)[1])

    return list(filter(fits, form.patches(WHOLE_POINTS))) if form.strides == (1, 1) else []


class ExactWinograd(Winograd):
    patch_type, product_type = "int16", "uint32"  # TVM tells LLVM that signed sums never wrap

    def _for_channels(self, body: Callable[[Any], None]) -> None:
        """The last vector is narrower, since most CPUs cannot mask a load of bytes."""
        for_lanes(self.form.run, 2 * self.lanes, lambda at: body(Lanes(at.start, at.valid or at.count)))

    def _results(self, values: list[Expr]) -> list[Expr]:
        odd, twos = _factors(self.algorithms)
        inverse = tir.like(values[0], pow(odd, -1, 1 << 32))
        return [tir.cast(value * inverse, "int32") >> twos for value in values]
