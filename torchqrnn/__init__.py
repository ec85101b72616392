"""The names of Salesforce's pytorch-qrnn, so that its programs and pickles work unedited."""

import warnings
from importlib import metadata

from .forget_mult import ForgetMult
from .qrnn import QRNN, QRNNLayer

if any(metadata.distributions(name="PyTorch-QRNN")):
    warnings.warn(
        "PyTorch-QRNN is installed too, and owns the same torchqrnn folder. Run "
        "`pip uninstall PyTorch-QRNN`, then reinstall torchqrnn_cpp.",
        stacklevel=2,
    )

__all__ = ["QRNN", "ForgetMult", "QRNNLayer"]
