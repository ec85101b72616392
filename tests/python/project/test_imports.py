import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from helpers import ROOT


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
    assert order.index("torchqrnn_cpp._stack") < order.index("torchqrnn_cpp.qrnn")
