"""The Python package's imports."""

import ast
import graphlib
import subprocess
import sys

import pytest

from support import ROOT

SOURCE_DIRECTORY = ROOT / "client/python/src"


def find_modules():
    paths = {}
    for path in SOURCE_DIRECTORY.glob("opwire/**/*.py"):
        name = ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts)
        paths[name.removesuffix(".__init__")] = path
    return paths


def find_imports(path, modules):
    """Includes the imports inside functions and under TYPE_CHECKING."""
    imported = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}:{node.lineno} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.add(submodule if submodule in modules else node.module)
    return imported & modules.keys()


def test_the_import_graph_is_acyclic():
    modules = find_modules()
    graph = {name: find_imports(path, modules) for name, path in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("opwire._request") < order.index("opwire._client") < order.index("opwire")


@pytest.mark.parametrize("version", ["1.13.1", "2.5.1+cu124", "2.9.1"])
def test_an_old_torch_is_rejected_with_the_version_of_the_extra(version, tmp_path):
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}")
    command = [sys.executable, "-c", "import opwire.torch"]
    stderr = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert f"ImportError: opwire.torch needs PyTorch 2.10 or later, but {version} is" in stderr
    assert 'torch = ["torch>=2.10"]' in (ROOT / "client/python/pyproject.toml").read_text("utf-8")
