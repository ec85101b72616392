"""What a call keeps for backward, and the most that it holds at once."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint

from helpers import assert_close, leaf, on_path
from timing import peak_bytes
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QRNNLayer, QRNNState, parallel


def bytes_kept(call, given=()):
    """For backward, beyond the `given` tensors."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        call()
    for tensor in given:
        storages.pop(tensor.data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def test_backward_keeps_the_gates_and_little_more(device):
    layer = QRNNLayer(8, 8, device=device)
    x = leaf(64, 4, 8, device=device, dtype=torch.float32)
    with on_path("portable"):
        assert 3 <= bytes_kept(lambda: layer(x), (x, *layer.parameters())) / x.nbytes <= 3.25


BUILDERS = {
    "QRNN": lambda device: QRNN(16, 16, 2, window=2, zoneout=0.1, dropout=0.1, device=device),
    "DropInLSTM": lambda device: DropInLSTM(16, 16, bidirectional=True, proj_size=8, device=device),
    "two stages": lambda device: DropInLSTM(16, 16, bidirectional=True, stages=2, device=device),
    "Pipeline": lambda device: parallel.Pipeline(QRNN(16, 16, 2), [device] * 2, 2),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_one_long_sequence_does_not_pad_the_others(device, name):
    module = BUILDERS[name](device)
    even, skewed = (
        [leaf(length, 16, device=device, dtype=torch.float32) for length in lengths]
        for lengths in ([50] * 100, [4505] + [5] * 99)
    )
    allowed = 1.2 * bytes_kept(lambda: module(pack_sequence(even)))
    packed = pack_sequence([sequence.detach() for sequence in skewed])
    packed.data.requires_grad_()
    assert bytes_kept(lambda: module(packed)) <= allowed

    def peak(batch):
        batch.data.requires_grad_()
        return peak_bytes(lambda: module(batch)[0].data.sum().backward(), torch.device(device))

    # Padding would take 90 times as much. A pipeline has nearly all tokens in one of its pieces.
    assert peak(packed) <= (1.5 if name == "Pipeline" else 1.2) * peak(
        pack_sequence([sequence.detach() for sequence in even])
    )

    padded, lengths = pad_sequence(skewed), [len(sequence) for sequence in skewed]
    assert bytes_kept(lambda: module(padded, lengths=lengths)) <= allowed


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("lengths", [None, [200, 150, 9, 0]], ids=str)
def test_decoding_step_by_step_keeps_one_copy_of_the_memory(device, lengths, autocast):
    decoder = QRNNDecoder(8, 64, 64).to(device)
    memory = leaf(200, 4, 64, device=device, dtype=torch.float32)

    def decode(steps):
        state = None
        with torch.autocast(device, torch.bfloat16, autocast):
            for step in torch.randn(steps, 1, 4, 8, device=device):
                _, state = decoder(step, memory, memory[-1:], state, memory_lengths=lengths)

    per_step = (bytes_kept(lambda: decode(11)) - bytes_kept(lambda: decode(1))) / 10
    assert 0 < per_step < memory.nbytes / 10


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize("wrap", ["stack", "layer", "hooked", "pipeline"])
def test_checkpointing_refuses_a_saved_history(wrap, called_before, reentrant):
    qrnn = QRNN(3, 4, window=2, save_prev_x=True)
    if wrap == "hooked":
        qrnn.layers[0].linear.register_forward_hook(lambda *_: None)
    module = {"layer": qrnn.layers[0], "pipeline": parallel.Pipeline(qrnn, ["cpu"])}.get(wrap, qrnn)
    x = leaf(5, 2, 3, dtype=torch.float32)
    if called_before:
        module(x)
    output = checkpoint(module, x, use_reentrant=reentrant)[0]
    saved = qrnn.layers[0].prevX
    with pytest.raises(RuntimeError, match="QRNNState"):
        output.sum().backward()
    assert qrnn.layers[0].prevX is saved


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_right_where_the_history_is_explicit_or_reset(reentrant):
    def pieces(module, x):
        module.reset()
        return module(x)[0] + module(x.cos())[0] + module.stream(x, QRNNState(None, x[:1]))[0]

    plain, x = QRNN(3, 4, window=2, save_prev_x=True), leaf(5, 2, 3, dtype=torch.float32)
    again = copy.deepcopy(plain)
    pieces(plain, x).sum().backward()
    checkpoint(pieces, again, x, use_reentrant=reentrant).sum().backward()
    assert_close(*([parameter.grad for parameter in m.parameters()] for m in (again, plain)))
