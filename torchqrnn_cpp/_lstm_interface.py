"""How `nn.LSTM` is called: what DropInLSTM shares with its quantized form."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Proxy

from ._arguments import Lengths, check_is_tensor
from ._fx import record_forward
from ._packing import Batch, like
from ._scripting.lstm import ScriptableLSTM, StackState
from ._stack import Sequences, as_sequences


class LSTMInterface(ScriptableLSTM):
    mode = "LSTM"

    def flatten_parameters(self) -> None:
        """Do nothing: only cuDNN needs this."""

    def extra_repr(self) -> str:
        defaults = {
            "num_layers": 1, "bias": True, "batch_first": False, "dropout": 0,
            "bidirectional": False, "proj_size": 0, "stages": 1, "window": 1, "zoneout": 0,
            "forget_bias": 0, "carry_history": False,
        }  # fmt: skip
        return f"{self.input_size}, {self.hidden_size}{self._chosen_options(defaults)}"

    def forward(
        self,
        input: Batch,
        hx: Sequence[Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, tuple[Tensor, ...]]:
        """Return the output and ``(h_n, c_n)``, or ``(h_n, c_n, history)`` with `carry_history`.

        `lengths` and `resets` mean what `QRNN`'s do.
        """
        if isinstance(input, Proxy):
            return record_forward(self, input, hx, lengths=lengths, resets=resets)
        h, c, history = (None, None, None) if hx is None else self._checked_state(hx)
        output, *new_state = self._run(as_sequences(input, lengths, resets), (c, h, history))
        return like(input, output), tuple(new_state)

    @property
    def _kind(self) -> str:
        """Its name in csrc/ops/kinds/kind.h."""
        return "two_stages" if self.stages == 2 else "lstm"

    def _run(self, sequences: Sequences, state: StackState) -> list[Tensor]:
        """Return the output and the parts of the state. It is TorchScript."""
        raise NotImplementedError

    def _checked_state(self, hx: Sequence[Tensor]) -> Sequence[Tensor | None]:
        sizes = (2, 3) if self.carry_history else (2,)
        if not isinstance(hx, (tuple, list)) or len(hx) not in sizes:
            expected = "(h, c) or (h, c, history)" if self.carry_history else "(h, c)"
            count = f" of {len(hx)}" if isinstance(hx, (tuple, list)) else ""
            raise TypeError(f"hx must be a tuple {expected}, got a {type(hx).__name__}{count}")
        check_is_tensor("h_0", hx[0])
        check_is_tensor("c_0", hx[1])
        if len(hx) == 3 and hx[2] is not None:
            check_is_tensor("history", hx[2])
        if self.stages == 1 and hx[0].requires_grad and not hx[1].requires_grad:
            self._warn_once(
                "DropInLSTM ignores h_0, which requires a gradient while c_0 does not. "
                "To condition it on something, pass that as c_0, or set stages=2."
            )
        if self.window > 1 and not self.carry_history:
            self._warn_once(
                "With window > 1, (h, c) is not DropInLSTM's whole state: each call's window "
                "starts from zeros. Set carry_history=True to continue a sequence exactly."
            )
        elif self.window > 1 and len(hx) == 2:
            self._warn_once(
                "With carry_history=True, DropInLSTM got (h, c) without a history, so the window "
                "starts from zeros. Pass all that it returned, or (h, c, None) to mean that."
            )
        return hx if len(hx) == 3 else (*hx, None)

    def _warn_once(self, message: str) -> None:
        if not torch.compiler.is_compiling() and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=6)
