"""No module imports itself by way of others, not even from inside a function. Only `Expr` and its operations may."""

import ast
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
    files = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (SOURCE / "caspar").rglob("*.py")
    }
    graph = {}
    for own, path in files.items():
        found = imports(ast.parse(path.read_bytes()))
        graph[own] = {f"{module}.{name}" if f"{module}.{name}" in files else module for module, name in found}
    assert "caspar.model.expr" in graph["caspar.model.shaping"]
    graph["caspar.model.expr"] -= {f"caspar.model.{name}" for name in OPERATIONS.split()}
    graph["caspar.model.elementwise"].remove("caspar.model.linalg")  # log(det(a)) is one operation
    TopologicalSorter(graph).prepare()  # its CycleError names the circle
