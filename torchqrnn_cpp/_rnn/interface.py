"""How `nn.LSTM` and `nn.GRU` are called: what our layers share with their quantized forms.

Each interface has a `forward` for eager calls, and typed forms of it for TorchScript.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.utils.rnn import PackedSequence

from .._core.arguments import (
    Batch,
    Lengths,
    Sequences,
    as_sequences,
    check_is_tensor,
    like,
    packing_of,
    warn,
    with_data,
)
from .._core.module import Resets, Scriptable, ScriptLengths, as_tensor, record_in_fx
from .._core.stack import StackCall, call_stack, chunks_of
from .checkpoints import check_kind

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]
GivenTriple = tuple[Tensor, Tensor, Tensor | None]
GivenPair = tuple[Tensor, Tensor | None]

#: A state as the operators take it: the cells, an LSTM's h, and the history.
StackState = tuple[Tensor | None, Tensor | None, Tensor | None]


def _of_pair(hx: Pair | None) -> StackState:
    return (None, None, None) if hx is None else (hx[1], hx[0], None)


def _of_triple(hx: GivenTriple | None) -> StackState:
    return (None, None, None) if hx is None else (hx[1], hx[0], hx[2])


def _of_gru(hx: GivenPair | None) -> StackState:
    return (None, None, None) if hx is None else (hx[0], None, hx[1])


class RNNInterface(Scriptable):
    # TorchScript has no truth value for None, so it reads carry_history through these properties.
    __jit_unused_properties__ = ["_carries_history", "_needs_carry_history"]  # noqa: RUF012
    __constants__ = ["stages", "_kind", *__jit_unused_properties__]  # noqa: RUF012

    #: Its name in csrc/ops/kind.h.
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
        """Return the output and the parts of the state. TorchScript compiles this too."""
        raise NotImplementedError

    def _run_in_engine(
        self, sequences: Sequences, state: StackState, parameters: list[Tensor], names: str
    ) -> list[Tensor]:
        call = StackCall(
            *sequences, parameters, names, self._kind, [self.window],
            [0, 1] * self.num_layers if bool(self.bidirectional) else [0],
            [float(self.zoneout)], self.training, bool(self.batch_first),
            "with_history" if self._carries_history else "cells", *state,
            bidirectional=bool(self.bidirectional), dropout=float(self.dropout),
            chunks=0 if is_scripting() else chunks_of(self),
        )  # fmt: skip
        return call_stack(call)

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

    @property
    def _carries_history(self) -> bool:
        return bool(self.carry_history)

    @property
    def _needs_carry_history(self) -> bool:
        return self.carry_history is None and self.window > 1 and not self.bidirectional

    def _refuse_plain_state(self, has_state: bool = True) -> None:
        if has_state and self._needs_carry_history:
            raise ValueError(
                "With window > 1, a state also needs the last inputs of the call before. Set "
                "carry_history=True to carry them in the state, or carry_history=False to start "
                "each call from a history of zeros."
            )

    def _overloads(self) -> dict[str, list[str]]:
        suffix = "_with_history" if self.carry_history else ""
        return {"forward": [f"_forward{suffix}", f"_forward_packed{suffix}"]}

    @property
    def _compiles_overloads(self) -> None:
        self._forward  # noqa: B018
        self._forward_packed  # noqa: B018
        self._forward_with_history  # noqa: B018
        self._forward_packed_with_history  # noqa: B018


class LSTMInterface(RNNInterface):
    mode = "LSTM"

    def forward(
        self,
        input: Batch,
        hx: Sequence[Tensor] | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, tuple[Tensor, ...]]:
        """Return the output and ``(h_n, c_n)``, or ``(h_n, c_n, history)`` with `carry_history`.

        `lengths` and `resets` mean what `QRNN`'s do.
        """
        if isinstance(input, Proxy):
            return record_in_fx("forward", self, input, hx, lengths=lengths, resets=resets)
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
                "To condition it on something, pass that as c_0, or use QuasiLSTM."
            )
        self._check_has_history("(h, c)", len(hx) == 3)
        return hx if len(hx) == 3 else (*hx, None)

    def _forward(
        self,
        input: Tensor,
        hx: Pair | None = None,
        lengths: ScriptLengths = None,
        resets: Resets = None,
    ) -> tuple[Tensor, Pair]:
        self._refuse_plain_state(hx is not None)
        output, h, c = self._run((input, as_tensor(lengths), resets, None), _of_pair(hx))
        return output, (h, c)

    def _forward_packed(
        self, input: PackedSequence, hx: Pair | None = None
    ) -> tuple[PackedSequence, Pair]:
        self._refuse_plain_state(hx is not None)
        output, h, c = self._run((input.data, None, None, packing_of(input)), _of_pair(hx))
        return with_data(input, output), (h, c)

    def _forward_with_history(
        self,
        input: Tensor,
        hx: GivenTriple | None = None,
        lengths: ScriptLengths = None,
        resets: Resets = None,
    ) -> tuple[Tensor, Triple]:
        output, h, c, history = self._run((input, as_tensor(lengths), resets, None), _of_triple(hx))
        return output, (h, c, history)

    def _forward_packed_with_history(
        self, input: PackedSequence, hx: GivenTriple | None = None
    ) -> tuple[PackedSequence, Triple]:
        sequences = (input.data, None, None, packing_of(input))
        output, h, c, history = self._run(sequences, _of_triple(hx))
        return with_data(input, output), (h, c, history)


class GRUInterface(RNNInterface):
    mode = "GRU"

    def forward(
        self,
        input: Batch,
        hx: Tensor | Sequence[Tensor | None] | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Batch, Tensor | tuple[Tensor, ...]]:
        """Return the output and ``h_n``, or ``(h_n, history)`` with `carry_history`.

        `lengths` and `resets` mean what `QRNN`'s do.
        """
        if isinstance(input, Proxy):
            return record_in_fx("forward", self, input, hx, lengths=lengths, resets=resets)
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

    def _forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: ScriptLengths = None,
        resets: Resets = None,
    ) -> tuple[Tensor, Tensor]:
        self._refuse_plain_state(hx is not None)
        output, h = self._run((input, as_tensor(lengths), resets, None), (hx, None, None))
        return output, h

    def _forward_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        self._refuse_plain_state(hx is not None)
        output, h = self._run((input.data, None, None, packing_of(input)), (hx, None, None))
        return with_data(input, output), h

    def _forward_with_history(
        self,
        input: Tensor,
        hx: GivenPair | None = None,
        lengths: ScriptLengths = None,
        resets: Resets = None,
    ) -> tuple[Tensor, Pair]:
        output, h, history = self._run((input, as_tensor(lengths), resets, None), _of_gru(hx))
        return output, (h, history)

    def _forward_packed_with_history(
        self, input: PackedSequence, hx: GivenPair | None = None
    ) -> tuple[PackedSequence, Pair]:
        output, h, history = self._run((input.data, None, None, packing_of(input)), _of_gru(hx))
        return with_data(input, output), (h, history)
