"""torch.compile, torch.export, AOTInductor, ONNX and CUDA graphs."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import torchqrnn_cpp
from helpers import BIN, assert_close, assert_same_with_gradients, on_path, run
from models import MODELS, example
from torchqrnn_cpp import QRNN, DropInLSTM, QRNNDecoder, QRNNLayer, QRNNState

# On both sides of a checkpoint's 16 steps, and of each window.
SIZES = [(7, 3), (2, 2), (16, 5), (17, 2), (40, 6)]
STEPS, BATCH = torch.export.Dim("T", min=2), torch.export.Dim("B", min=2)
DYNAMIC = ({0: STEPS, 1: BATCH}, {0: BATCH})
MAIN = [
    "forget_mult",
    "QRNN bidirectional lengths",
    "DropInLSTM bidirectional",
    "resets",
    "two stages",
    "QuasiLSTM",
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_like_eager(compiled, model, arguments):
    sources = [arguments[0], *model.parameters()]
    assert_same_with_gradients(compiled(*arguments), model(*arguments), sources)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_one_graph_serves_every_size(device, name):
    model = MODELS[name]().to(device)
    backend = "inductor" if name in MAIN else "aot_eager"
    # Inductor pads an unaligned product where that times faster, and then keeps the first call's
    # strides in a dynamic backward. A plain nn.Linear fails that way too.
    options = {"shape_padding": False} if backend == "inductor" else None
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True, options=options)
    for size in SIZES:
        with torch.compiler.set_stance("default" if size == SIZES[0] else "fail_on_recompile"):
            assert_like_eager(compiled, model, example(*size, device))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MAIN)
def test_compiled_inference(device, name, mode):
    model = MODELS[name]().to(device)
    with mode():
        arguments = example(7, 3, device)
        assert_close(
            torch.compile(model, backend="aot_eager", fullgraph=True)(*arguments), model(*arguments)
        )


def test_compiled_saved_history_zoneout_and_a_list_of_lengths(device):
    module = QRNN(4, 4, 2, window=2, save_prev_x=True, zoneout=0.5, device=device)
    x, results = example(5, 2, device)[0], []
    for function in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        module.reset()
        torch.manual_seed(1)
        results.append(function(x, function(x, lengths=[5, 2])[1]))
    assert_same_with_gradients(*results, [x, *module.parameters()])


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.slow
def test_resets_as_an_input_of_the_graph(device, hooked, tmp_path):
    import onnxruntime

    module = QRNN(4, 4, 2, window=3, bidirectional=True, device=device).eval()
    if hooked:
        module.layers[1].linear.register_forward_hook(lambda _, args, gates: gates + 1)

    def call(steps, batch):
        x, lengths = example(steps, batch, device)
        return (x,), {"lengths": lengths, "resets": torch.rand(steps, batch, device=device) < 0.3}

    args, kwargs = call(7, 3)
    torchqrnn_cpp.onnx.export(module, args, tmp_path / "model.onnx", kwargs=kwargs)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    args, kwargs = call(19, 5)
    expected = module(*args, **kwargs)
    feeds = {
        name: part.detach().cpu().numpy() for name, part in {"input": args[0], **kwargs}.items()
    }
    assert_close([torch.from_numpy(result) for result in session.run(None, feeds)], expected)
    assert_same_with_gradients(compiled(*args, **kwargs), expected, args)


def test_a_packed_sequence_breaks_the_graph_but_works(device):
    module = DropInLSTM(4, 4, bidirectional=True, device=device)
    packed = pack_sequence([torch.randn(length, 4, device=device) for length in (2, 5)], False)
    assert_close(torch.compile(module, backend="aot_eager")(packed), module(packed))


@pytest.mark.cuda
@pytest.mark.parametrize("name", MAIN)
def test_reduce_overhead(name):
    model = MODELS[name]().cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_like_eager(compiled, model, example(20, 3, "cuda"))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_in_a_cuda_graph(name):
    model = MODELS[name]().cuda()
    x, lengths = example(900, 3, "cuda")

    def step():
        results = model(x, lengths)
        loss = sum(result.square().sum() for result in results)
        grads = torch.autograd.grad(loss, [x, *model.parameters()])
        return [result.detach() for result in results], grads

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for _ in range(2):
        for static, new in zip((x.detach(), lengths), example(900, 3, "cuda"), strict=True):
            static.copy_(new.detach())
        graph.replay()
        assert_close(captured, step())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_export_save_and_load(device, name, tmp_path):
    model = MODELS[name]().to(device)
    program = torch.export.export(model, example(7, 3, device), dynamic_shapes=DYNAMIC)
    for form in (program, program.run_decompositions()):
        torch.export.save(form, tmp_path / "model.pt2")
        loaded = torch.export.load(tmp_path / "model.pt2").module()
        for size in SIZES:
            x, lengths = example(*size, device)
            assert_same_with_gradients(loaded(x, lengths), model(x, lengths), [x])


def test_export_with_a_qrnn_state(tmp_path):
    module, x = QRNN(4, 4, 2, window=2), torch.randn(5, 3, 4)
    state = module.stream(x)[1].map(torch.Tensor.detach)
    torch.export.save(torch.export.export(module, (x, state)), tmp_path / "model.pt2")
    result = torch.export.load(tmp_path / "model.pt2").module()(x, state)
    assert isinstance(result[1], QRNNState)
    assert_close(result, module(x, state))


class AllMain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.models = torch.nn.ModuleList(MODELS[name]() for name in MAIN)

    def forward(self, x, lengths):
        return tuple(result for model in self.models for result in model(x, lengths))


@pytest.mark.slow
def test_an_aotinductor_package_runs_without_python(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHQRNN_PATH", "portable")
    model = AllMain().to(device).eval()
    with torch.no_grad():
        program = torch.export.export(model, example(7, 3, device), dynamic_shapes=DYNAMIC)
        package = torch._inductor.aoti_compile_and_package(
            program, package_path=str(tmp_path / "model.pt2")
        )
        x, lengths = example(19, 5, device)
        expected = model(x, lengths)
        with on_path("portable"):
            assert_close(torch._inductor.aoti_load_package(package)(x, lengths), expected)
    torch.save({"x": x, "lengths": lengths}, tmp_path / "in.pt")
    assert "libpython" not in run("ldd", BIN / "run_package").stdout
    files = [tmp_path / "in.pt", tmp_path / "out.pt"]
    run(BIN / "run_package", package, device, *files, env={"NVIDIA_TF32_OVERRIDE": "0"})
    assert_close(torch.load(tmp_path / "out.pt"), expected)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_onnx(device, name, tmp_path):
    import onnx
    import onnxruntime

    model, path = MODELS[name]().to(device).eval(), tmp_path / "model.onnx"
    torchqrnn_cpp.onnx.export(model, example(7, 3, device), path)
    exported = onnx.load(path)
    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in exported.graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for size in [*SIZES, (1, 1)]:
        x, lengths = example(*size, device)
        named = {"x": x.detach().cpu().numpy(), "lengths": lengths.cpu().numpy()}
        results = session.run(
            None, {given.name: named[given.name] for given in session.get_inputs()}
        )
        assert_close([torch.from_numpy(result) for result in results], model(x, lengths))


@pytest.mark.parametrize("kind", [QRNN, QRNNLayer, DropInLSTM, QRNNDecoder])
def test_numpy_sizes_compile(kind):
    four, x = np.int64(4), torch.randn(5, 2, 4)
    sizes = (four, four) if kind is QRNNLayer else (four, four, four)
    module = kind(*sizes, window=np.int64(2), zoneout=np.float32(0.5)).eval()
    arguments = (x, x, x[:1]) if kind is QRNNDecoder else (x,)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*arguments), module(*arguments))
