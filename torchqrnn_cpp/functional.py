"""ForgetMult, the scan at the heart of a QRNN."""

from torch import Tensor, nn

from ._core.native import ops


def forget_mult(
    f: Tensor,
    x: Tensor,
    hidden_init: Tensor | None = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> Tensor:
    """Return ``c[t] = f[t] * x[t] + (1 - f[t]) * c[t - 1]`` for every step: f = 0 keeps the state.

    Args:
        f: Of the rank of `x`, and broadcast to it.
        x: Time first (second with `batch_first`), then any shape.
        hidden_init: The shape of one step, with or without a leading 1. Zeros by default.
        reverse: Run from the last step to the first.
        batch_first: `f` and `x` have the batch first, and time second.

    Returns:
        Every step's c, in the shape of `x`.

    Example:
        >>> forget_mult(torch.full((3,), 0.5), torch.ones(3))
        tensor([0.5000, 0.7500, 0.8750])
    """
    if batch_first:
        cells: Tensor = ops.forget_mult_batch_first(f, x, hidden_init, reverse)
    else:
        cells = ops.forget_mult(f, x, hidden_init, reverse)
    return cells


class ForgetMult(nn.Module):
    """`forget_mult` as a module. A call's `use_cuda` is ignored: the tensors' device decides.

    Example:
        >>> ForgetMult()(torch.rand(5, 3, 10), torch.randn(5, 3, 10), torch.zeros(3, 10)).shape
        torch.Size([5, 3, 10])
    """

    def forward(
        self, f: Tensor, x: Tensor, hidden_init: Tensor | None = None, use_cuda: bool = True
    ) -> Tensor:
        return forget_mult(f, x, hidden_init)
