"""Quasi-Recurrent Neural Networks on C++ and CUDA kernels."""

from pathlib import Path

from . import _vmap, onnx, parallel  # noqa: F401
from ._native import build_info
from .decoder import QRNNDecoder
from .functional import ForgetMult, forget_mult
from .layer import QRNNLayer
from .lstm import DropInLSTM, replace_lstm
from .qrnn import QRNN
from .state import QRNNState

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
    "build_info",
    "cmake_prefix_path",
    "forget_mult",
    "onnx",
    "parallel",
    "replace_lstm",
]
