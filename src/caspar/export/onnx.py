"""An ONNX model whose one custom node is the solve, and the library that ONNX Runtime loads for it."""

from __future__ import annotations

import importlib.util
from collections.abc import Container, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from caspar.backends.cpu import toolchain
from caspar.errors import CasparError, ModelError

#: The columns of the node's second output.
OUTCOME = ("status", "nit", "cost")


def write(
    folder: Path, name: str, unknowns: Mapping[Any, Any], parameters: Mapping[Any, Any], required: Container[Any]
) -> None:
    """Each parameter is an input, and so is each unknown's start. Those with a value can be left out."""
    if not importlib.util.find_spec("onnx"):
        raise CasparError("Writing ONNX needs the package onnx. Install Caspar with its extra `onnx`")
    from onnx import TensorProto, helper, numpy_helper, save

    given = {x: f"{x.name}_start" if x in unknowns else x.name for x in (*parameters, *unknowns)}
    names = [*given.values(), *(x.name for x in unknowns), *OUTCOME]
    if repeated := [word for k, word in enumerate(names) if word in names[:k] or not word or word.startswith("/")]:
        raise ModelError(f"ONNX needs a name of its own for each input and output, and {repeated[0]!r} is none")
    nodes, stored, values = list[Any](), list[Any](), {**parameters, **unknowns}

    def constant(array: np.ndarray) -> str:
        stored.append(numpy_helper.from_array(array, f"/{len(stored)}"))
        return stored[-1].name

    def node(kind: str, *operands: Any, output: str = "", **settings: Any) -> str:
        inputs = [x if isinstance(x, str) else constant(x) for x in operands]
        nodes.append(helper.make_node(kind, inputs, [output or f"/n{len(nodes)}"], **settings))
        return nodes[-1].output[0]

    def part(whole: str, start: int, shape: tuple[int, ...], output: str = "") -> str:
        cut = node("Slice", whole, np.array([start]), np.array([start + np.prod(shape, dtype=int)]))
        return node("Reshape", cut, np.array(shape, np.int64), output=output)

    flat = [
        node("Concat", np.zeros(0), *(node("Reshape", given[x], np.array([-1])) for x in own), axis=0)
        for own in (parameters, unknowns)
    ]
    nodes.append(helper.make_node("Solve", flat, ["/x", "/outcome"], domain=f"caspar.{name}"))
    for x, start in zip(unknowns, accumulate((x.size for x in unknowns), initial=0)):
        part("/x", start, x.shape, x.name)
    kinds = {"status": TensorProto.INT64, "nit": TensorProto.INT64, "cost": TensorProto.DOUBLE}
    for k, word in enumerate(OUTCOME):
        node("Cast", part("/outcome", k, ()), output=word, to=kinds[word])
    inputs = [helper.make_tensor_value_info(given[x], TensorProto.DOUBLE, values[x].shape) for x in given]
    outputs = [helper.make_tensor_value_info(x.name, TensorProto.DOUBLE, x.shape) for x in unknowns]
    outputs += [helper.make_tensor_value_info(word, kind, ()) for word, kind in kinds.items()]
    stored += [numpy_helper.from_array(np.array(values[x]), given[x]) for x in given if x not in required]
    graph = helper.make_graph(nodes, name, inputs, outputs, stored)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(f"caspar.{name}", 1)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="caspar"), folder / f"{name}.onnx")
    sources = sorted(f"src/{path.name}" for path in folder.glob("src/*.c"))
    command = [*toolchain.compiler(), *toolchain.flags(""), "-Iinclude", *sources]
    toolchain.run(command, f"lib{name}_onnx.so", folder)
