import random
import re
import sys

import pytest
import torch

from files import InputError, load_checkpoint, read_lines, save_checkpoint
from helpers import BIN, ROOT, assert_close, assert_equal, run, torchrun
from lm_corpus import read_corpus
from seq2seq import read_pairs
from seq2seq_model import END, PAD, START, Translator

EXAMPLES = ROOT / "examples" / "python"
SENTENCES = ["the cat sat on the mat", "a dog ran to the café", "birds sing in the naïve morning"]
TEXT = "".join(f"{sentence}\n" for sentence in random.Random(0).choices(SENTENCES, k=150))
MESSY = {
    "bom, crlf and empty lines": b"\xef\xbb\xbf\r\n" + TEXT.replace("\n", " \r\n\r\n").encode(),
    "utf-16 without a last newline": TEXT.strip().encode("utf-16"),
}
BAD = {
    "missing": None,
    "empty": b"\xef\xbb\xbf \n",
    "latin-1": TEXT.encode("latin-1"),
    "nul": b"a\0b\0",
}


class Example:
    """A language model example, its data and a checkpoint, in a folder."""

    def __init__(self, language, folder, device="cpu"):
        self.language, self.device, self.file = language, device, folder / "train.txt"
        for split in ("train", "valid", "test"):
            (folder / f"{split}.txt").write_text(TEXT)

    def run(self, checkpoint, *options, ranks=None, check=True):
        if self.language == "python":
            program, data = [EXAMPLES / "language_model.py"], self.file.parent
            program = program if ranks else [sys.executable, *program]
        else:
            program, data = ["--no-python"] * bool(ranks) + [BIN / "char_lm"], self.file
        sizes = ["--size", 32, "--layers", 2, "--steps", 10, "--batch-size", 4, "--epochs", 2]
        places = [
            "--data",
            data,
            "--checkpoint",
            self.file.with_name(checkpoint),
            "--device",
            self.device,
        ]
        command = [*program, *sizes, *places, *options]
        return torchrun(ranks, *command) if ranks else run(*command, check=check)

    def weights(self, checkpoint):
        contents = torch.load(self.file.with_name(checkpoint), weights_only=True)
        return contents.get("weights", contents)


@pytest.fixture(params=["python", "c++"])
def example(request, tmp_path):
    return Example(request.param, tmp_path)


@pytest.mark.slow
def test_learns_and_a_resumed_run_equals_an_unbroken_one(example, device):
    example.device = device
    options = ["--dropout", 0.1, "--layers", 1] if example.language == "python" else []
    output = example.run("whole.pt", *options, "--epochs", 5).stdout
    scores = [
        float(score) for score in re.findall(r"(?:valid perplexity|held-out loss) +(\S+)", output)
    ]
    assert len(scores) == 5
    assert scores[-1] < 0.7 * scores[0]
    assert "the " in output.split("/s\n")[-1]
    example.run("parts.pt", *options)
    assert "after epoch 2" in example.run("parts.pt", *options, "--epochs", 5).stdout
    assert_close(example.weights("parts.pt"), example.weights("whole.pt"), torch.float32)

    refused = example.run("parts.pt", "--size", 8, check=False)
    assert (refused.returncode, "parts.pt was trained with another" in refused.stderr) == (1, True)
    assert not list(example.file.parent.glob("*.tmp"))


@pytest.mark.parametrize("form", MESSY)
def test_messy_text_reads_like_clean_text(tmp_path, form):
    example = Example("c++", tmp_path)
    clean = read_lines(example.file)
    example.run("clean.pt", "--epochs", 1, "--steps", 200)
    example.file.write_bytes(MESSY[form])
    example.run("messy.pt", "--epochs", 1, "--steps", 200)
    assert_equal(example.weights("messy.pt"), example.weights("clean.pt"))

    vocabulary, (train, valid, _) = read_corpus(tmp_path, 1)
    assert_equal(train, valid)
    assert set(vocabulary) == {"<eos>", "<unk>"}.union(*clean)


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_gets_one_line_that_names_it(example, fault):
    example.file.unlink()
    if BAD[fault] is not None:
        example.file.write_bytes(BAD[fault])
    if example.language == "python" and fault != "missing":
        with pytest.raises(InputError, match="^[^\n]*train.txt[^\n]*$"):
            read_lines(example.file)
        return
    result = example.run("unused.pt", check=False)
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*train\.txt.*\n", result.stderr)


def test_python_checkpoints_are_atomic_and_checked(tmp_path):
    path = tmp_path / "model.pt"
    save_checkpoint({"settings": {"size": 1}}, path)
    with pytest.raises(Exception, match="pickle|local object"):
        save_checkpoint({"settings": lambda: None}, path)
    assert load_checkpoint(path, {"size": 1}) == {"format": 1, "settings": {"size": 1}}
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="model.pt is damaged"):
        load_checkpoint(path, {})


def test_a_python_checkpoint_keeps_its_mode_and_its_link(tmp_path):
    target, link = tmp_path / "target.pt", tmp_path / "link.pt"
    target.touch(0o600)
    link.symlink_to(target)
    save_checkpoint({"epochs": 3}, link)
    assert link.is_symlink()
    assert (torch.load(target)["epochs"], target.stat().st_mode & 0o777) == (3, 0o600)


def test_a_flipped_byte_is_refused_or_changes_nothing(tmp_path):
    path, weights = tmp_path / "model.pt", torch.randn(40)
    save_checkpoint({"settings": {"size": 1}, "weights": weights}, path)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            loaded = load_checkpoint(path, {"size": 1})
        except InputError:
            refused += 1
        else:
            assert loaded["weights"].equal(weights), place
    assert refused > 400


@pytest.mark.parametrize("rate", ["50", "inf"])
@pytest.mark.slow
def test_a_diverged_run_keeps_the_checkpoint(tmp_path, rate):
    example = Example("python", tmp_path)
    example.run("a.pt", "--epochs", 1)
    before = (tmp_path / "a.pt").read_bytes()
    result = example.run("a.pt", "--lr", rate, check=False)
    assert (result.returncode, "diverged in epoch 2" in result.stderr) == (1, True)
    assert (tmp_path / "a.pt").read_bytes() == before
    with pytest.raises(InputError, match="diverged"):
        save_checkpoint({"weights": {"unused": torch.tensor([0, torch.nan])}}, tmp_path / "a.pt")


@pytest.mark.parametrize("moment", [torch.nan, 1e6])
def test_a_diverged_cpp_run_keeps_the_checkpoint(tmp_path, moment):
    example = Example("c++", tmp_path)
    example.run("a.pt", "--epochs", 1, "--steps", 200)
    stored = example.weights("a.pt")
    stored["mean.output.weight"][0] = moment
    torch.save(stored, tmp_path / "a.pt")
    before = (tmp_path / "a.pt").read_bytes()
    result = example.run("a.pt", "--steps", 200, check=False)
    assert (result.returncode, "diverged in epoch 2" in result.stderr) == (1, True)
    assert (tmp_path / "a.pt").read_bytes() == before


def test_what_a_kill_left_is_removed(example, tmp_path):
    left, others = (
        tmp_path / "a[1].pt.4242.tmp",
        [tmp_path / "a[1].pt.notes.tmp", tmp_path / "b.pt.1.tmp"],
    )
    for file in (left, *others):
        file.touch()
    example.run("a[1].pt", "--epochs", 1, "--steps", 200)
    assert sorted(tmp_path.glob("*.tmp")) == others


@pytest.mark.parametrize("place", ["/proc/a.pt", "train.txt/a.pt"])
@pytest.mark.parametrize("program", ["python", "c++", "seq2seq"])
@pytest.mark.slow
def test_a_bad_path_fails_before_training(tmp_path, program, place):
    example, path = Example(program, tmp_path), tmp_path / place
    if program == "seq2seq":
        result = run(sys.executable, EXAMPLES / "seq2seq.py", "--checkpoint", path, check=False)
    else:
        result = example.run("unused.pt", "--checkpoint", path, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"error: cannot write {path}")


@pytest.mark.slow
def test_int8_keeps_the_perplexity(tmp_path):
    options = ["--model", "quasi", "--int8", "--epochs", 4, "--dropout", 0]
    output = Example("python", tmp_path).run("a.pt", *options).stdout
    scores = dict(re.findall(r"in (\w+): test perplexity (\S+)", output))
    assert float(scores["int8"]) == pytest.approx(float(scores["float32"]), rel=0.01)


@pytest.mark.slow
def test_two_python_ranks_equal_one_with_the_joined_batch(tmp_path):
    example = Example("python", tmp_path)
    exact = ["--dropout", 0, "--zoneout", 0, "--lr", 0.05, "--tied"]
    example.run("one.pt", *exact, "--batch-size", 8)
    example.run("two.pt", *exact, "--epochs", 1, ranks=2)
    assert example.run("two.pt", *exact, ranks=2).stdout.count("test perplexity") == 1
    assert_close(example.weights("two.pt"), example.weights("one.pt"))


@pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.cuda)]
)
@pytest.mark.slow
def test_cpp_ranks_share_the_data_and_resume(tmp_path, device, ranks):
    example = Example("c++", tmp_path, device)
    example.run("parts.pt", "--epochs", 1, "--steps", 50, ranks=ranks)
    assert example.run("parts.pt", "--steps", 50, ranks=ranks).stdout.count("characters/s") == 1
    example.run("joined.pt", "--steps", 50, "--batch-size", 4 * ranks)
    assert example.weights("parts.pt")["updates"] == example.weights("joined.pt")["updates"] > 0


@pytest.mark.cuda
def test_python_under_torchrun_with_an_lstm_on_the_gpu(tmp_path):
    assert (
        "test perplexity"
        in Example("python", tmp_path, "cuda").run("a.pt", "--model", "lstm", ranks=1).stdout
    )


def test_demo(device):
    output = run(sys.executable, EXAMPLES / "demo.py", "--steps", 25, "--device", device).stdout
    losses = dict(re.findall(r"(\S+): held-out loss (\S+) after", output))
    assert list(losses) == ["nn.LSTM", "QuasiLSTM"]
    assert all(float(loss) < 3.6 for loss in losses.values())


@pytest.mark.slow
def test_a_compiled_model_learns_on_the_same_paths(tmp_path):
    example = Example("python", tmp_path)
    options = ["--profile", "--dropout", 0, "--zoneout", 0, "--epochs", 1]
    for name, flags in (("eager.pt", []), ("compiled.pt", ["--compile"])):
        output = example.run(name, *options, "--lr", 0.1, *flags).stdout
        assert re.findall(r"torchqrnn::(\w+): 2 levels", output) == [
            "portable_forward",
            "portable_backward",
        ]
    assert_close(example.weights("compiled.pt"), example.weights("eager.pt"))


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("1,0", marks=pytest.mark.two_gpus)])
@pytest.mark.slow
def test_seq2seq_learns_from_parallel_files(tmp_path, devices):
    draw = random.Random(0)
    lines = [" ".join(draw.choices("abcdefgh", k=3)) for _ in range(400)]
    (tmp_path / "source").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    (tmp_path / "target").write_text("\n\n".join(lines).upper() + "\n\n\n")
    files = ["--source", tmp_path / "source", "--target", tmp_path / "target"]
    sizes = ["--steps", 200, "--size", 16, "--layers", 1, "--lr", 0.02, "--batch-size", 32]
    output = run(
        sys.executable, EXAMPLES / "seq2seq.py", *files, *sizes, "--devices", devices
    ).stdout
    assert float(re.search(r"exactly right: (\S+)%", output)[1]) >= 80


@pytest.mark.parametrize(
    ("flags", "lowest", "highest"), [([], 0.9, 1), (["--memoryless"], 0.15, 0.35)]
)
@pytest.mark.slow
def test_only_a_policy_with_memory_beats_chance(device, flags, lowest, highest):
    command = [EXAMPLES / "policy.py", "--updates", 120, "--device", device, *flags]
    returns = re.findall(r"return (\S+) over", run(sys.executable, *command).stdout)
    assert float(returns[0]) < 0.35
    assert lowest <= float(returns[-1]) <= highest


@pytest.mark.slow
def test_one_sequence_over_three_ranks_trains_as_over_one(device):
    command = [EXAMPLES / "long_sequence.py", "--steps=20000", "--updates=30"]
    # One rank and three take different kernels, whose TF32 roundings would grow over the updates.
    env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {"NVIDIA_TF32_OVERRIDE": "0"}
    outputs = [torchrun(ranks, *command, env=env).stdout for ranks in (1, 3)]
    alone, split = ([float(n) for n in re.findall(r"\d+\.\d+", output)] for output in outputs)
    assert split == pytest.approx(alone, rel=0.01)
    assert split[-2] < 70 < 90 < split[-1]


def test_misaligned_files_are_refused(tmp_path):
    (tmp_path / "a").write_text("one\n\nthree\n")
    (tmp_path / "b").write_text("eins\ndrei\n")
    with pytest.raises(InputError, match="line 2 has text in .*b but none in .*a"):
        read_pairs(tmp_path / "a", tmp_path / "b")


def test_a_wide_beam_finds_the_likeliest_sequence():
    model = Translator(6, 5, 4, 2, 0, [torch.device("cpu")]).double()
    source = torch.randint(1, 6, (3, 8))
    source[2, :4] = PAD
    # Half trained, so that the likeliest sequences are neither empty nor obvious.
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(25):
        optimizer.zero_grad()
        middle = torch.randint(3, 5, (4, 8))
        model(source, torch.cat([middle[:1] * 0 + START, middle, middle[:1] * 0 + END])).backward()
        optimizer.step()
    # A sequence may have up to 15 of two tokens; this beam never has to drop one of up to 6.
    found = model.beam_search(source, 256)
    short = [[3 + int(bit) for bit in bin(number)[3:]] for number in range(1, 32)]

    def cost(column, tokens):
        target = torch.tensor([START, *tokens, END])[:, None]
        return model(source[:, column : column + 1], target).item() * (len(tokens) + 1)

    for column, tokens in enumerate(found):
        assert cost(column, tokens) <= min(cost(column, other) for other in short) + 1e-9
    assert any(found)
