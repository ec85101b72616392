"""pytorch-qrnn's three ForgetMult classes, which are now one."""

from torchqrnn_cpp import ForgetMult

CPUForgetMult = GPUForgetMult = ForgetMult

__all__ = ["CPUForgetMult", "ForgetMult", "GPUForgetMult"]
