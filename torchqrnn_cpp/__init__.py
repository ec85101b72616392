"""Quasi-Recurrent Neural Networks on C++ and CUDA kernels."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from . import onnx, parallel
from ._core import vmap as _vmap  # noqa: F401
from ._core.native import build_info
from ._exporting.aten import decompositions
from .converting import convert
from .decoder import QRNNDecoder
from .functional import ForgetMult, forget_mult
from .layer import QRNNLayer
from .lstm import DropInLSTM
from .patching import patched
from .qrnn import QRNN
from .quantized import quantize
from .quasi import QuasiGRU, QuasiLSTM
from .state import QRNNState

# Each of these plugs into a part of torch that is private or being retired.
for _name in ("_core.flops", "_exporting.onnx_dynamo", "_exporting.onnx_torchscript"):
    with suppress(ImportError):
        import_module(f".{_name}", __name__)

__version__: str = build_info()["version"]

#: For ``CMAKE_PREFIX_PATH``, so that ``find_package(torchqrnn)`` finds this package's library.
cmake_prefix_path: str = str(Path(__file__).parent)

__all__ = [
    "QRNN",
    "DropInLSTM",
    "ForgetMult",
    "QRNNDecoder",
    "QRNNLayer",
    "QRNNState",
    "QuasiGRU",
    "QuasiLSTM",
    "build_info",
    "cmake_prefix_path",
    "convert",
    "decompositions",
    "forget_mult",
    "onnx",
    "parallel",
    "patched",
    "quantize",
]
