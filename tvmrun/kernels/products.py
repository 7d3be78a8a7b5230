"""The loops that each arithmetic needs."""

from tvmrun.kernels import methods, sparse
from tvmrun.kernels.gemm import Locate, Operand, Product
from tvmrun.kernels.kernel import Kernel
from tvmrun.kernels.rounded import RoundedProduct

_KINDS = {
    methods.SPARSE: sparse.OfFloats,
    methods.SPARSE_INT16: RoundedProduct,
    methods.SPARSE_BYTES: sparse.OfBytes,
}


def build_product(kernel: Kernel, left: Operand, right: Operand, locate: Locate, group: int = 1) -> None:
    _KINDS.get(kernel.knobs["arithmetic"], Product)(kernel, left, right, locate, group).build()
