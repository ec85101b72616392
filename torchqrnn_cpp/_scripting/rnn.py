"""An LSTM's and a GRU's calls in TorchScript."""

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._packing import packing_of, with_data
from .base import Lengths, Scriptable, as_tensor

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]
GivenTriple = tuple[Tensor, Tensor, Tensor | None]
GivenPair = tuple[Tensor, Tensor | None]
StackState = tuple[Tensor | None, Tensor | None, Tensor | None]


def _of_pair(hx: Pair | None) -> StackState:
    return (None, None, None) if hx is None else (hx[1], hx[0], None)


def _of_triple(hx: GivenTriple | None) -> StackState:
    return (None, None, None) if hx is None else (hx[1], hx[0], hx[2])


def _of_gru(hx: GivenPair | None) -> StackState:
    return (None, None, None) if hx is None else (hx[0], None, hx[1])


class ScriptableRNN(Scriptable):
    """A subclass has `_run(sequences, state)`."""

    # TorchScript has no truth value for None, so it reads carry_history through these properties.
    __jit_unused_properties__ = ["_carries_history", "_needs_carry_history"]  # noqa: RUF012
    __constants__ = ["stages", "_kind", *__jit_unused_properties__]  # noqa: RUF012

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


class ScriptableLSTM(ScriptableRNN):
    def _forward(
        self,
        input: Tensor,
        hx: Pair | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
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
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Triple]:
        output, h, c, history = self._run((input, as_tensor(lengths), resets, None), _of_triple(hx))
        return output, (h, c, history)

    def _forward_packed_with_history(
        self, input: PackedSequence, hx: GivenTriple | None = None
    ) -> tuple[PackedSequence, Triple]:
        sequences = (input.data, None, None, packing_of(input))
        output, h, c, history = self._run(sequences, _of_triple(hx))
        return with_data(input, output), (h, c, history)


class ScriptableGRU(ScriptableRNN):
    def _forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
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
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Pair]:
        output, h, history = self._run((input, as_tensor(lengths), resets, None), _of_gru(hx))
        return output, (h, history)

    def _forward_packed_with_history(
        self, input: PackedSequence, hx: GivenPair | None = None
    ) -> tuple[PackedSequence, Pair]:
        output, h, history = self._run((input.data, None, None, packing_of(input)), _of_gru(hx))
        return with_data(input, output), (h, history)
