"""How `nn.LSTM` and `nn.GRU` are called: what our layers share with their quantized forms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ._arguments import Lengths, check_is_tensor
from ._checkpoints import check_kind
from ._fx import record_forward
from ._packing import Batch, like
from ._scripting.rnn import ScriptableGRU, ScriptableLSTM, ScriptableRNN, StackState
from ._stack import Sequences, as_sequences
from ._warning import warn


class RNNInterface(ScriptableRNN):
    #: Its name in csrc/ops/kinds/kind.h.
    _kind: str
    stages = 2

    def flatten_parameters(self) -> None:
        """Do nothing: only cuDNN needs this."""

    def extra_repr(self) -> str:
        defaults: dict[str, object] = {
            "num_layers": 1, "bias": True, "batch_first": False, "dropout": 0,
            "bidirectional": False, "proj_size": 0, "stages": 1, "window": 1, "zoneout": 0,
            "forget_bias": 0, "carry_history": None,
        }  # fmt: skip
        if self._kind.startswith("quasi"):
            del defaults["stages"], defaults["forget_bias"]
        return f"{self.input_size}, {self.hidden_size}{self._chosen_options(defaults)}"

    def _name_for_users(self) -> str:
        return f"Quasi{self.mode}" if self._kind.startswith("quasi") else "DropInLSTM"

    def _run(self, sequences: Sequences, state: StackState) -> list[Tensor]:
        """Return the output and the parts of the state. It is TorchScript."""
        raise NotImplementedError

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        check_kind(self, state_dict, prefix, metadata.get("version"))
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def _check_has_history(self, state: str, has_history: bool) -> None:
        """Refuse a given `state` with which a window would lose its history unasked."""
        self._refuse_plain_state()
        if self.carry_history and self.window > 1 and not has_history:
            raise ValueError(
                f"With carry_history=True, {self._name_for_users()} got {state} without a history. "
                f"Pass all that it returned, or ({state.strip('()')}, None) to start the window "
                "from zeros."
            )

    def _warn_once(self, message: str) -> None:
        if not torch.compiler.is_compiling() and message not in self._warned:
            self._warned.add(message)
            warn(message)


class LSTMInterface(RNNInterface, ScriptableLSTM):
    mode = "LSTM"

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
        self._check_has_history("(h, c)", len(hx) == 3)
        return hx if len(hx) == 3 else (*hx, None)


class GRUInterface(RNNInterface, ScriptableGRU):
    mode = "GRU"

    def forward(
        self,
        input: Batch,
        hx: Tensor | Sequence[Tensor | None] | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, Tensor | tuple[Tensor, ...]]:
        """Return the output and ``h_n``, or ``(h_n, history)`` with `carry_history`.

        `lengths` and `resets` mean what `QRNN`'s do.
        """
        if isinstance(input, Proxy):
            return record_forward(self, input, hx, lengths=lengths, resets=resets)
        h, history = (None, None) if hx is None else self._checked_state(hx)
        output, *new_state = self._run(as_sequences(input, lengths, resets), (h, None, history))
        return like(input, output), tuple(new_state) if self.carry_history else new_state[0]

    def _checked_state(self, hx: Any) -> Sequence[Tensor | None]:
        has_history = self.carry_history and isinstance(hx, (tuple, list)) and len(hx) == 2
        h, history = hx if has_history else (hx, None)
        check_is_tensor("h_0" if has_history else "hx", h)
        if history is not None:
            check_is_tensor("history", history)
        self._check_has_history("h", bool(has_history))
        return h, history
