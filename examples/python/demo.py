"""Train an nn.LSTM and its replacement for the same steps on Python's own documentation.

Both models come from the same code, which asks for an `nn.LSTM`. The second is built inside
`patched()`, as a library's model would be.
"""

import argparse
import math
import time
from contextlib import nullcontext
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from tqdm import tqdm

from arguments import default_device, positive, usable_device
from lm_model import LanguageModel, State, as_streams
from torchqrnn_cpp import patched

SIZE, LAYERS, BATCH, LENGTH = 128, 2, 16, 128
SECONDS, FEWEST_STEPS = 35, 300
PROMPT = "The function "


def train(
    model: LanguageModel, streams: Tensor, name: str, steps: int, seconds: float, fewest_steps: int
) -> tuple[int, float]:
    """Stop after `steps`, or once `seconds` and `fewest_steps` are over. Return both as taken."""
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    # The first call loads libraries, which is no part of training.
    model(streams[:LENGTH])[0].sum().backward()
    state, taken, started = State(), 0, time.perf_counter()

    def progress() -> float:
        in_time = min((time.perf_counter() - started) / seconds, taken / fewest_steps)
        return max(taken / steps, in_time)

    with tqdm(
        total=100, desc=name, bar_format="{desc} {percentage:3.0f}%|{bar:40}|{postfix}"
    ) as bar:
        while (done := progress()) < 1:
            start = taken * LENGTH % (len(streams) - LENGTH)
            tokens = streams[start : start + LENGTH + 1]
            logits, state = model(tokens[:-1], tuple(part.detach() for part in state))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            taken += 1
            bar.set_postfix_str(f"loss {loss.item():.2f}", refresh=False)
            bar.update(int(100 * done) - bar.n)
        bar.update(100 - bar.n)
    return taken, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds",
        type=positive,
        help=f"the most that the LSTM gets; if unset, {SECONDS} but {FEWEST_STEPS} steps at least",
    )
    parser.add_argument(
        "--steps", type=positive, default=2000, help="the most that each model gets"
    )
    parser.add_argument("--device", type=usable_device, default=default_device())
    arguments = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "tf32"

    text = " ".join(word for topic in sorted(set(topics.values())) for word in topic.split())
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = torch.tensor([numbers[character] for character in text], device=arguments.device)
    cut = len(tokens) * 19 // 20
    streams, held_out = as_streams(tokens[:cut], BATCH), as_streams(tokens[cut:], BATCH)
    print(f"{len(text):,} characters of Python's documentation, on {arguments.device}")

    steps, seconds, reports = arguments.steps, arguments.seconds or SECONDS, []
    fewest_steps = 1 if arguments.seconds else FEWEST_STEPS
    for name, scope in (("nn.LSTM", nullcontext), ("QuasiLSTM", patched)):
        torch.manual_seed(0)
        with scope():
            model = LanguageModel("lstm", len(alphabet), SIZE, LAYERS).to(arguments.device)
        steps, elapsed = train(model, streams, name, steps, seconds, fewest_steps)
        seconds = math.inf
        sample = model.generate([numbers[character] for character in PROMPT], 160, 0.6)
        reports.append(
            f"\n{name}: held-out loss {model.mean_loss(held_out):.3f} after {steps} steps "
            f"in {elapsed:.1f} s\n  {PROMPT}{''.join(alphabet[token] for token in sample)}"
        )
    print(*reports, sep="\n")


if __name__ == "__main__":
    main()
