import ast
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from helpers import ROOT, run


def test_the_packages_modules_import_one_way():
    imports = {}
    for path in (ROOT / "torchqrnn_cpp").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        imports[".".join(parts)] = {
            resolve_name("." * node.level + (node.module or name.name), ".".join(parts[:-1]))
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.level
            for name in node.names
        }
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("torchqrnn_cpp._core.stack") < order.index("torchqrnn_cpp.qrnn")


def test_importing_replaces_nothing_of_torchs_and_leaves_the_compiler_out():
    program = """
import sys, torch
def names():
    owners = [own for name, own in sys.modules.items() if name.partition(".")[0] == "torch"]
    owners += [torch.Tensor, torch.nn.Module, torch.nn.LSTM, torch.nn.Linear]
    return {(id(own), name): value for own in owners for name, value in vars(own).items()}
def switches():
    return (
        torch.get_rng_state().tolist(), torch.get_float32_matmul_precision(), list(sys.meta_path),
        torch.backends.cudnn.allow_tf32, torch.get_num_threads(), torch.cuda.is_initialized(),
    )
before, switched = names(), switches()
import torchqrnn_cpp
after = names()
print(*[key[1] for key, value in before.items() if after[key] is not value])
print(switches() == switched, "torch._dynamo" in sys.modules)
"""
    # QRNNState joins the classes that torch.load trusts.
    expected = ["_marked_safe_globals_set", "True", "False"]
    assert run(sys.executable, "-c", program).stdout.split() == expected


@pytest.mark.parametrize(
    "removal",
    [
        "sys.modules['torch._higher_order_ops.scan'] = sys.modules['torch._compile'] = None",
        "del torch._subclasses.functional_tensor.FunctionalTensorMode",
        "sys.modules['torch.onnx._internal.torchscript_exporter'] = None",
        "sys.modules['torch.utils.flop_counter'] = sys.modules['torch.distributed.nn'] = None",
        "sys.modules['torch.ao.quantization.quantization_mappings'] = None",
        "del torch.utils._pytree._register_namedtuple, torch._C._current_graph_task_id",
    ],
)
@pytest.mark.slow
def test_layers_train_without_a_private_part_of_torch(removal):
    program = f"""
import sys, torch
{removal}
import torchqrnn_cpp as q
for layer in (q.QuasiLSTM(3, 4), q.QRNN(3, 4, window=2)):
    layer(torch.randn(5, 2, 3))[0].sum().backward()
    print(all(parameter.grad.any() for parameter in layer.parameters()))
"""
    assert run(sys.executable, "-c", program).stdout.split() == ["True", "True"]
