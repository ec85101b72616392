"""Where pytorch-qrnn's pickles look for their classes."""

from torchqrnn_cpp import QRNN, ForgetMult, QRNNLayer

__all__ = ["QRNN", "ForgetMult", "QRNNLayer"]
