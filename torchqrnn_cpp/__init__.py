"""Quasi-Recurrent Neural Networks on C++ and CUDA kernels."""

from contextlib import suppress
from pathlib import Path

from . import _vmap, onnx, parallel  # noqa: F401
from ._exporting.aten import decompositions
from ._native import build_info
from .converting import convert
from .decoder import QRNNDecoder
from .functional import ForgetMult, forget_mult
from .layer import QRNNLayer
from .lstm import DropInLSTM
from .patching import patched
from .qrnn import QRNN
from .quasi import QuasiGRU, QuasiLSTM
from .state import QRNNState

# Each of these plugs into a part of torch that is private or being retired.
with suppress(ImportError):
    from . import _flops  # noqa: F401
with suppress(ImportError):
    from ._exporting import onnx_dynamo as _onnx_dynamo  # noqa: F401
with suppress(ImportError):
    from ._exporting import onnx_torchscript as _onnx_torchscript  # noqa: F401
with suppress(ImportError):
    from . import quantized  # noqa: F401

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
]
