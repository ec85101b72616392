"""QRNNLayer's calls in TorchScript."""

from torch import Tensor

from .._native import ops
from .._plain import plain_parameters
from ..state import QRNNState, layer_history
from .base import Lengths, Scriptable, as_tensor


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
        return plain_parameters([self.linear]) is not None

    def _forward(
        self,
        X: Tensor,
        hidden: Tensor | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        history = self.prevX if self.window > 1 else None
        keeps = bool(self.save_prev_x) and self.window > 1
        if self._has_plain_linear:
            if keeps and history is None:
                batch = X.size(0 if self.batch_first else 1)
                history = X.new_zeros(self.window - 1, batch, self.input_size)
            saved = None if history is None else [history]
            results = self._call_operator(X, "layer", QRNNState(hidden), saved, lengths, resets)
        else:
            results = self._three_steps(X, hidden, history, keeps, as_tensor(lengths), resets)
        if keeps:
            self.prevX = results[2].detach()
        return results[0], results[1].to(results[0].dtype)

    def _forward_with_state(
        self, X: Tensor, hidden: QRNNState, lengths: Lengths = None, resets: Tensor | None = None
    ) -> tuple[Tensor, QRNNState]:
        if self._has_plain_linear:
            output, cell, latest = self._call_operator(X, "stream", hidden, None, lengths, resets)
        else:
            given = hidden.history
            if given is not None and (given.size(0) != 1 or given.size(2) != self.history_size):
                raise RuntimeError(f"state.history has the wrong shape {given.shape}")
            history = layer_history(given, 0, self.window, self.input_size)
            output, cell, latest = self._three_steps(
                X, hidden.cell, history, True, as_tensor(lengths), resets
            )
            latest = ops._flatten_history(latest)
        return output, QRNNState(cell, latest)

    def _call_operator(
        self,
        input: Tensor,
        form: str,
        state: QRNNState,
        saved_inputs: list[Tensor] | None,
        lengths: Lengths,
        resets: Tensor | None,
    ) -> list[Tensor]:
        bias = self.linear.bias
        results: list[Tensor] = ops._stack(
            input, [self.linear.weight], [] if bias is None else [bias], form, [self.window],
            [float(self.zoneout)], state.cell, None, state.history, as_tensor(lengths), resets,
            training=self.training, batch_first=bool(self.batch_first), saved_inputs=saved_inputs,
            poolings=self._pooling, reversed=[int(self.reverse)],
        )  # fmt: skip
        return results
