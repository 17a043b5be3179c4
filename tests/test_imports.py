"""Rules on what a module may know, beyond the import contracts in `pyproject.toml`."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import caspar

SOURCE = Path(caspar.__file__).parents[1]
#: `Expr`'s methods call these, which make `Expr`s.
OPERATIONS = "booleans calculus from_numpy from_torch indexing latex methods object_arrays printing products shaping"


def imports(node):
    """(module, name) for each import that runs. Those for type checkers do not."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, None) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((node.module, alias.name) for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_there_is_no_import_circle():
    """Not even from inside a function. Only `Expr` and its operations may form one."""
    files = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (SOURCE / "caspar").rglob("*.py")
    }
    graph = {}
    for own, path in files.items():
        found = imports(ast.parse(path.read_bytes()))
        graph[own] = {f"{module}.{name}" if f"{module}.{name}" in files else module for module, name in found}
    assert "caspar.model.expr" in graph["caspar.model.shaping"]
    for kind in ("caspar.model.expr", "caspar.model.complex.pairs"):  # real and complex expressions
        graph[kind] -= {f"caspar.model.{name}" for name in [*OPERATIONS.split(), "complex.arithmetic"]}
    graph["caspar.model.elementwise"].remove("caspar.model.linalg")  # log(det(a)) is one operation
    TopologicalSorter(graph).prepare()  # its CycleError names the circle


def words_of_code(tree):
    """Its names, imports and strings, without comments and docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Constant) and node in docstrings):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def test_only_its_back_end_and_its_export_know_cuda():
    """The registry of back ends has its name. All other code asks a `Device`."""
    found = {}
    for path in (SOURCE / "caspar").rglob("*.py"):
        own, words = path.relative_to(SOURCE / "caspar").as_posix(), words_of_code(ast.parse(path.read_bytes()))
        if named := {word for word in words if re.search("cuda|cupy|nvrtc", word, re.IGNORECASE)}:
            found[own] = named
    assert "cupy" in found["backends/cuda/arrays.py"]
    outside = {own: named for own, named in found.items() if not own.startswith(("backends/cuda/", "export/cuda.py"))}
    assert outside == {"backends/choose.py": {"cuda", "Cuda"}}
