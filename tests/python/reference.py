"""The mathematics as plain float64 loops on the CPU, sharing no code with the layers."""

import itertools
from functools import partial

import torch

from torchqrnn_cpp.reference import quasi_cell


def exact(tensor):
    """A differentiable float64 copy on the CPU."""
    return None if tensor is None else tensor.to("cpu", torch.float64)


def forget_mult(f, x, cell=None, reverse=False):
    f, x = exact(f), exact(x)
    cell = torch.zeros_like(x[0]) if cell is None else exact(cell).reshape(x.shape[1:])
    steps = list(zip(f.expand_as(x).unbind(), x.unbind(), strict=True))
    cells = []
    for share, value in reversed(steps) if reverse else steps:
        cell = share * value + (1 - share) * cell
        cells.append(cell)
    return torch.stack(cells[::-1] if reverse else cells)


def pool_step(gates, cell, count, scale=1.0, lstm_sign=False):
    z, f, *rest = gates.chunk(count, -1)
    f = (1 - f.sigmoid() if lstm_sign else f.sigmoid()) * scale
    weight = rest[1].sigmoid() * scale if count == 4 else f
    cell = weight * z.tanh() + (1 - f) * cell
    return (rest[0].sigmoid() * cell if rest else cell), cell


def pool(gates, count, cell, lengths, scale, reverse, lstm_sign, resets=None):
    """All sequences at once, with a (T, B, H) `scale`. Returns what `_scan` does."""
    valid = (torch.arange(len(gates))[:, None] < lengths.cpu())[..., None]
    fresh = torch.zeros_like(valid) if resets is None else resets[..., None] & valid
    if reverse:
        fresh = torch.cat([fresh[1:], torch.zeros_like(fresh[:1])])
    steps = list(zip(exact(gates).where(valid, 0), exact(scale), valid, fresh, strict=True))
    cell = exact(cell)[0]
    outputs, last = [], torch.zeros_like(cell)
    for step, step_scale, counts, anew in reversed(steps) if reverse else steps:
        output, moved = pool_step(step, cell.where(~anew, 0), count, step_scale, lstm_sign)
        cell, last = moved.where(counts, cell), output.where(counts, last)
        outputs.append(output.where(counts, 0))
    return torch.stack(outputs[::-1] if reverse else outputs), cell[None], last[None]


def layer(x, weight, bias, count, cell=None, history=None, reverse=False, **pooling):
    """One sequence, (T, I). Returns the output, the last cell and the (k - 1, I) history."""
    units, window = len(weight) // count, weight.size(1) // x.size(1)
    cell = x.new_zeros(units) if cell is None else cell
    seen = list(x.new_zeros(window - 1, x.size(1)) if history is None else history)
    outputs = []
    for step in x.flip(0) if reverse else x:
        seen.append(step)
        gates = exact(weight) @ torch.cat(seen[::-1][:window])
        output, cell = pool_step(gates if bias is None else gates + bias, cell, count, **pooling)
        outputs.append(output)
    output = torch.stack(outputs) if outputs else x.new_zeros(0, units)
    kept = seen[len(seen) - window + 1 :]
    return output.flip(0) if reverse else output, cell, torch.stack(kept) if kept else x[:0]


def two_stages(x, weight_ih, weight_hh, bias, state, history, reverse, scales):
    """One sequence, (T, I). Returns the output, (h, c) and the history.

    `scales(t)` is zoneout's factor for each stage.
    """
    rows, window = weight_hh.size(1), weight_ih.size(1) // x.size(1)
    h, c = state or (x.new_zeros(len(weight_hh) // 2), x.new_zeros(rows // 2))
    seen = list(x.new_zeros(window - 1, x.size(1)) if history is None else history)
    outputs = {}
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        seen.append(x[t])
        gates = weight_ih @ torch.cat(seen[::-1][:window]) + bias
        before, c = c, pool_step(gates[:rows], c, 2, scales(t)[0], lstm_sign=True)[1]
        gates = gates[rows:] + weight_hh @ torch.cat([c, before])
        h = outputs[t] = pool_step(gates, h, 2, scales(t)[1], lstm_sign=True)[1]
    output = torch.stack([outputs[t] for t in range(len(x))]) if outputs else x.new_zeros(0, len(h))
    kept = seen[len(seen) - window + 1 :]
    return output, (h, c), torch.stack(kept) if kept else x[:0]


def quasi(x, weight_ih, weight_hh, bias, state, history, reverse, scales, is_gru=False):
    """QuasiLSTM's cell, with the arguments and results of `two_stages`. A scale is per pair."""
    window = weight_ih.size(1) // x.size(1)
    state = state or (x.new_zeros(len(weight_hh) // 2), x.new_zeros(weight_hh.size(1) // 2))
    history = x.new_zeros(window - 1, x.size(1)) if history is None else history
    times = list(reversed(range(len(x))) if reverse else range(len(x)))
    seen = torch.cat([history, x[times]])
    windows = torch.cat([seen[window - 1 - lag :][: len(x)] for lag in range(window)], 1)
    moves = [
        torch.stack([x.new_ones((len(part) + 1) // 2) * scales(t)[stage] for t in times])
        if times
        else 1
        for stage, part in enumerate(state[::-1])
    ]
    h, c = quasi_cell(windows, state, weight_ih, weight_hh, bias, moves)
    output = (torch.cat([h, c], 1) if is_gru else h)[1:]
    return output[times], (h[-1], c[-1]), seen[len(x) :]


def in_pieces(run, resets, x, state, history, reverse):
    """Cut one sequence at its resets, and call `run(piece, state, history)` for each piece."""
    starts = [] if resets is None else resets[: len(x)].nonzero().flatten().tolist()
    pieces = [x[a:b] for a, b in itertools.pairwise([0, *filter(None, starts), len(x)])]
    heir = len(pieces) - 1 if reverse else None if 0 in starts else 0
    results = [
        run(piece, *((state, history) if index == heir else (None, None)))
        for index, piece in enumerate(pieces)
    ]
    return torch.cat([result[0] for result in results]), *results[0 if reverse else -1][1:]


def layer_in_pieces(
    resets, x, weight, bias, count, cell=None, history=None, reverse=False, **pooling
):
    def run(piece, *start):
        return layer(piece, weight, bias, count, *start, reverse, **pooling)

    return in_pieces(run, resets, x, cell, history, reverse)


def _row(resets, b, batch_first):
    return None if resets is None else resets.cpu()[b] if batch_first else resets.cpu()[:, b]


def _padded(sequence, steps):
    return torch.cat([sequence, sequence.new_zeros(steps - len(sequence), sequence.size(1))])


def _batched(run, x, lengths, batch_first):
    """Run each sequence alone, and stack each part of the results on dimension 1."""
    x = exact(x).transpose(0, 1) if batch_first else exact(x)
    lengths = [len(x)] * x.size(1) if lengths is None else lengths
    results = [run(x[:length, b], b) for b, length in enumerate(lengths)]
    output = torch.stack([_padded(result[0], len(x)) for result in results], 1)
    states = [torch.stack(parts, 1) for parts in list(zip(*results, strict=True))[1:]]
    return output.transpose(0, 1) if batch_first else output, *states


def _history(joined, row, b, window, features):
    if joined is None:
        return None
    return exact(joined)[row, b, : (window - 1) * features].view(window - 1, features)


def _joined(histories):
    longest = max(history.numel() for history in histories)
    return torch.stack([_padded(history.reshape(-1, 1), longest)[:, 0] for history in histories])


def qrnn(module, x, cell=None, history=None, lengths=None, resets=None):
    """A stack without random draws. Returns the output, the cells and the joined history."""

    def run(features, b):
        cells, histories = [], []
        for depth in range(module.num_layers):
            outputs = []
            sides = (
                [module.layers, module.reverse_layers] if module.bidirectional else [module.layers]
            )
            for side, layers in enumerate(sides):
                own, row = layers[depth], len(cells)
                output, last, kept = layer_in_pieces(
                    _row(resets, b, module.batch_first),
                    features,
                    own.linear.weight,
                    exact(own.linear.bias),
                    2 + own.output_gate + own.input_gate,
                    None if cell is None else exact(cell)[row, b],
                    _history(history, row, b, own.window, features.size(1)),
                    side == 1 or own.reverse,
                    scale=1 - own.zoneout,
                )
                outputs.append(output)
                cells.append(last)
                histories.append(kept)
            output = torch.cat(outputs, 1)
            features = torch.cat([features, output], 1) if module.dense else output
        return output, torch.stack(cells), _joined(histories)

    return _batched(run, x, lengths, module.batch_first)


def drop_in_lstm(module, x, cell=None, lengths=None, resets=None, h=None, history=None):
    """Returns the output, h_n and c_n, and the history if the module carries one.

    It serves QuasiLSTM too. QuasiGRU's state is its `cell`, and it returns no c_n.
    """
    is_gru, units = module.mode == "GRU", module.hidden_size
    sizes = (units - units // 2, units // 2) if is_gru else (module.proj_size or units, units)
    cell_of = two_stages if hasattr(module, "forget_bias") else partial(quasi, is_gru=is_gru)
    if is_gru and cell is not None:
        h, cell = cell.split(sizes, 2)
    named = {name: exact(parameter) for name, parameter in module.named_parameters()}

    def one_stage(name, own_resets, features, state, history, reverse):
        output, last, kept = layer_in_pieces(
            own_resets, features, named["weight_ih" + name], named.get("bias_ih" + name), 3,
            state[1], history, reverse, scale=1 - module.zoneout, lstm_sign=True,
        )  # fmt: skip
        output = output @ named["weight_hr" + name].T if module.proj_size else output
        return output, (output[0 if reverse else -1] if len(output) else state[0], last), kept

    def both_stages(name, own_resets, features, state, history, reverse):
        weights = named["weight_ih" + name], named["weight_hh" + name]
        bias = named["bias_ih" + name] + named["bias_hh" + name] if module.bias else 0

        def run(piece, *start):
            return cell_of(
                piece, *weights, bias, *start, reverse, lambda t: [1 - module.zoneout] * 2
            )

        return in_pieces(run, own_resets, features, state, history, reverse)

    def run(features, b):
        lasts, cells, histories = [], [], []
        for depth in range(module.num_layers):
            outputs = []
            for suffix in ["", "_reverse"][: 1 + module.bidirectional]:
                row = len(cells)
                state = [
                    features.new_zeros(size) if part is None else exact(part)[row, b]
                    for part, size in zip((h, cell), sizes, strict=True)
                ]
                output, (last, last_cell), kept = (one_stage, both_stages)[module.stages - 1](
                    f"_l{depth}{suffix}", _row(resets, b, module.batch_first), features, state,
                    _history(history, row, b, module.window, features.size(1)), bool(suffix),
                )  # fmt: skip
                outputs.append(output)
                lasts.append(last)
                cells.append(last_cell)
                histories.append(kept)
            features = torch.cat(outputs, 1)
        state = torch.stack(lasts), torch.stack(cells), _joined(histories)
        state = (torch.cat(state[:2], 1), state[2]) if is_gru else state
        return features, *state[: len(state) - 1 + bool(module.carry_history)]

    return _batched(run, x, lengths, module.batch_first)


def decoder(module, x, memory, final, memory_lengths):
    """Returns the output and the cells."""
    named = {name: exact(parameter) for name, parameter in module.named_parameters()}
    memory = exact(memory).transpose(0, 1) if module.batch_first else exact(memory)
    units = module.hidden_size

    def run(features, b):
        cells = []
        for depth, summary in enumerate(exact(final)[:, b].reshape(module.num_layers, -1)):
            weight = named[f"linears.{depth}.weight"]
            bias = named[f"linears.{depth}.bias"] + named[f"conditions.{depth}.weight"] @ summary
            pooling = {"scale": 1 - module.zoneout}
            cell_steps = layer(features, weight[: 2 * units], bias[: 2 * units], 2, **pooling)[0]
            features, last, _ = layer(features, weight, bias, 3, **pooling)
            cells.append(last)
        values = memory[: memory_lengths[b], b]
        keys = values @ named["query.weight"] if "query.weight" in named else values
        context = (cell_steps @ keys.T).softmax(1) @ values
        mixed = context @ named["from_context.weight"].T + cell_steps @ named["from_cell.weight"].T
        return features / cell_steps * mixed, torch.stack(cells)

    return _batched(run, x, None, module.batch_first)
