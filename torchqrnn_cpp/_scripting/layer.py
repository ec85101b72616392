"""QRNNLayer's calls in TorchScript."""

from torch import Tensor, nn

from .._plain import are_products, is_plain, names_of
from .._stack import StackCall, call_stack
from ..state import QRNNState
from .base import Lengths, Scriptable, as_tensor, check_rows


class ScriptableLayer(Scriptable):
    __constants__ = ["_has_plain_linear", "_pooling", "history_size", "batch_first", "reverse"]  # noqa: RUF012
    __jit_unused_properties__ = [*__constants__[:3], "gate_count"]  # noqa: RUF012

    # No buffer: DistributedDataParallel would overwrite it with rank 0's.
    prevX: Tensor | None

    def _overloads(self) -> dict[str, list[str]]:
        return {"forward": ["_forward", "_forward_with_state"]}

    @property
    def _compiles_overloads(self) -> None:
        self._forward  # noqa: B018
        self._forward_with_state  # noqa: B018

    @property
    def _has_plain_linear(self) -> bool:
        return is_plain(self.linear, nn.Linear) and are_products([self.linear])

    def _forward(
        self,
        X: Tensor,
        hidden: Tensor | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        history = self.prevX if self.window > 1 else None
        keeps = bool(self.save_prev_x) and self.window > 1
        if keeps and history is None:
            batch = X.size(0 if self.batch_first else 1)
            history = X.new_zeros(self.window - 1, batch, self.input_size)
        saved = None if history is None else [history]
        form = "layer_with_prev_x" if keeps else "layer"
        results = self._run(X, form, QRNNState(hidden), saved, lengths, resets)
        if keeps:
            self.prevX = results[2].detach()
        return results[0], results[1]

    def _forward_with_state(
        self, X: Tensor, hidden: QRNNState, lengths: Lengths = None, resets: Tensor | None = None
    ) -> tuple[Tensor, QRNNState]:
        check_rows("state.history", hidden.history, 1, self.history_size)
        output, cell, history = self._run(X, "with_history", hidden, None, lengths, resets)
        return output, QRNNState(cell, history)

    def _run(
        self,
        input: Tensor,
        form: str,
        state: QRNNState,
        saved: list[Tensor] | None,
        lengths: Lengths,
        resets: Tensor | None,
    ) -> list[Tensor]:
        parameters: list[Tensor] = []
        if self._has_plain_linear:
            bias = self.linear.bias
            parameters = [self.linear.weight] if bias is None else [self.linear.weight, bias]
        call = StackCall(
            input, as_tensor(lengths), resets, None, parameters, names_of(parameters, 1),
            self._pooling, [self.window], [int(self.reverse)], [float(self.zoneout)], self.training,
            bool(self.batch_first), form, state.cell, None, state.history, saved,
        )  # fmt: skip
        return call_stack(call) if self._has_plain_linear else self._call_linear(call)
