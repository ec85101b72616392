"""A valid call of every operator."""

import torch

import torchqrnn_cpp  # noqa: F401

NAMES = sorted(
    name.removeprefix("torchqrnn::")
    for name in torch._C._dispatch_get_all_op_names()
    # Its weights are no tensors; test_quantized.py has it.
    if name.startswith("torchqrnn::") and name != "torchqrnn::_quantized_stack"
)
FLOAT32 = 6  # Its number in c10.


def valid_arguments(name, device):
    has_no_derivative = name.endswith(("scan_backward", "levels_backward"))

    def real(*shape):
        return torch.rand(shape, device=device, requires_grad=not has_no_derivative)

    lengths, order = (torch.tensor(values, device=device) for values in ([18, 5], [1, 0]))
    mask = torch.rand(18, 2, 4, device=device) < 0.7
    x, gates, cell, history = real(18, 2, 4), real(18, 2, 12), real(1, 2, 4), real(1, 2, 4)
    options = (3, True, False, 0.75, True)
    scan = (gates, None, cell, lengths, mask, *options, True)
    window = (x, history, lengths, 2, True, False)
    lists = ([real(12, 8)], [real(12)], [real(3, 4)])
    layer = (x, real(12, 8), real(12), cell, history, lengths, 2, 3, 0.25, False, True, False)
    resets = torch.rand(18, 2, device=device) < 0.2
    layout = (lengths, resets, None, None, False, True)
    sequence_scan = (gates, None, cell, mask, 3, True, 0.75)
    sequence_window = (x, real(2, 2, 4), 3, *layout)
    weights = [real(16, 8), real(8, 8), real(16, 4), real(8, 8)]
    levels = (
        x, [real(2, 2, 4), real(2, 2, 4)], [history], weights, [real(16), real(16)], [mask] * 4,
        [mask], "two_stages", [2, 1], [1, 0], 1.0, 0.25, FLOAT32, False, False,
    )  # fmt: skip
    if name == "_levels_backward":
        planned = (*levels, [16 if device == "cuda" else 1, 1, 1, 1], *layout[:5], None)
        results = torch.ops.torchqrnn._levels(*planned)
        grads = [torch.rand_like(result) for result in results[:3]]
        return (grads, results[3:], list(range(10)), torch.float32, False, *planned)
    return {
        "_levels": (*levels, [], *layout[:5], None),
        "_decomposed_levels": (*levels, [], *layout[:5], None),
        "_run_stack": (
            x, lengths, resets, None, [*lists[0], *lists[1]], "weight_ih bias_ih", "fo", [2], [1],
            [0.25], False, False, "with_history", cell, None, history, None, False, False, 0.0,
            False, 0,
        ),
        "_checked_resets": (resets, x),
        "_decomposed_sequence_scan": (*sequence_scan, True, *layout),
        "_reset_recurrence": (real(18, 2, 4), x, cell, resets, True),
        "_sequence_history": sequence_window,
        "_sequence_pool": (gates, cell, "fo", 0.25, False, *layout),
        "_sequence_scan": (*sequence_scan, True, *layout),
        "_sequence_scan_backward": (x, cell, history, real(16), *sequence_scan, *layout),
        "_sequence_window": sequence_window,
        "_stack": (x, *lists[:2], "stream", [2], [0.25], cell, None, history, lengths, resets),
        "forget_mult": (real(18, 2, 4), x, real(2, 4), True),
        "forget_mult_batch_first": (real(18, 2, 1), x, real(18, 4), False),
        "pool": (gates, cell, lengths, 3, 0.25, False, True, False),
        "window": window,
        "_attend": (real(3, 2, 4), x, lengths, False),
        "_check_sequence": ("input", x, 4),
        "_check_state": ("hidden", cell, [1, 2, 4], x),
        "_checked_lengths": (lengths, x, False, "lengths"),
        "_decoder_summaries": (x, real(3, 2, 4), real(2, 2, 2), real(4, 4), 1, 4, False),
        "_decomposed_forget_mult": (real(18, 2, 4), x, cell, False),
        "_flatten_history": (history,),
        "_join_histories": ([history, real(1, 2, 7)],),
        "_layer": layer,
        "_stream_layer": layer,
        "_int8_linear": (
            x.detach().cpu(),
            torch.randint(-127, 128, (5, 4), dtype=torch.int8),
            torch.ones(3, 5),
        ),
        "_linear": (x, real(5, 4), real(5)),
        "_lstm_stack": (
            x, real(1, 2, 3), cell, history, lengths, *lists, 2, 0.0, 0.0, True, False, False, True,
        ),
        "_next_history": window,
        "_recurrence": (real(18, 2, 4), x, cell, True),
        "_scan": scan,
        "_unpack": (real(5, 4), torch.tensor([2, 2, 1]), order, False),
    }[name]  # fmt: skip
