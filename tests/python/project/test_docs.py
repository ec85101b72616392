"""The samples in the README and the docs run, and the links lead somewhere."""

import doctest
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch

import torchqrnn_cpp
from helpers import BIN, ROOT, python_samples, run
from release_cases import public_names
from torchqrnn_cpp import parallel

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_samples(page)], ids=lambda page: page.name
)
@pytest.mark.slow
def test_python_samples(device, page, tmp_path):
    """A page's samples run in order, as one program."""
    samples = [
        sample
        for sample in python_samples(page)
        if hasattr(torch.jit, "script") or "torch.jit." not in sample
    ]
    (tmp_path / "page.py").write_text("\n".join(samples))
    run(
        sys.executable,
        "page.py",
        cwd=tmp_path,
        env={"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None,
    )


def test_cpp_samples(tmp_path):
    """tests/cpp/CMakeLists.txt compiles them into one program."""
    count = sum(page.read_text().count("```cpp\n") for page in PAGES)
    assert run(BIN / "doc_samples", cwd=tmp_path).stdout.endswith(f"ran {count} samples\n")


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """GitHub makes one from each heading: in lower case, without punctuation, and with hyphens."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = Path(page.parent, path) if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_public_functions_name_the_types_that_they_return():
    functions = {path: value for path, value in public_names().items() if inspect.isfunction(value)}
    returned = {
        path: str(function.__annotations__["return"]) for path, function in functions.items()
    }
    assert len(returned) > 20
    assert {path: text for path, text in returned.items() if "Any" in text} == {}


DOCUMENTED = {
    **{name: getattr(torchqrnn_cpp, name) for name in torchqrnn_cpp.__all__},
    **{f"parallel.{name}": getattr(parallel, name) for name in parallel.__all__},
    "onnx.export": torchqrnn_cpp.onnx.export,
}
WITH_EXAMPLES = [name for name, own in DOCUMENTED.items() if callable(own)]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
@pytest.mark.slow
def test_each_public_docstring_has_an_example_that_runs(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert f" torchqrnn_cpp.{name}\n" in (ROOT / "docs/api.md").read_text()
    names = {"torch": torch, "nn": torch.nn, **DOCUMENTED}
    test = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, names, name, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted > 0
    assert results.failed == 0
