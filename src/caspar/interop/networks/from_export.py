"""The graph in a file of `torch.export`, which is JSON."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from caspar.interop.networks import aten_operators
from caspar.interop.networks.aten_operators import Tensor
from caspar.interop.networks.torch_archive import Archive, Refused, tensor

#: Before PyTorch 2.8, the archive had this part, and no folders.
_EARLIER = "serialized_exported_program.json"
#: The schema's numbers for the types of tensors.
_TYPES = dict(enumerate(["Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double"], 1)) | {
    12: "Bool",
    13: "BFloat16",
}
_LITERALS = ["int", "ints", "bool", "bools", "string", "strings", "device", "layout", "memory_format"]
#: Arguments that are given by position even where the file does not say so.
_OPERANDS = ("self", "condition", "other", "exponent", "mat2", "a", "b")


def is_exported(archive: Archive) -> bool:
    return _EARLIER in archive.files or "archive_format" in archive.files


class ExportedGraph:
    def __init__(self, archive: Archive) -> None:
        program, stored = _parts(archive)
        self._graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
        inputs, outputs = ([_tagged(x) for x in signature[f"{end}_specs"]] for end in ("input", "output"))
        if changed := [kind for kind, _ in outputs if kind != "user_output"]:
            raise Refused(f"the network keeps a state ({changed[0]}). Call module.eval() before you export it")
        given = [spec["arg"] for kind, spec in inputs if kind == "user_input" and "as_tensor" in spec["arg"]]
        if len(given) != 1 or len(outputs) != 1:
            raise Refused(f"one input and one output are needed; it has {len(given)} and {len(outputs)}")
        self._input, self._output = given[0]["as_tensor"]["name"], outputs[0][1]["arg"]
        #: The module's name for each stored tensor, by the graph's.
        self._names = {
            spec["arg"]["name"]: spec[f"{kind}_name"]
            for kind, spec in inputs
            if kind in ("parameter", "buffer", "tensor_constant")
        }
        self._stored = {name: stored[name] for name in self._names.values()}
        #: A lifted tensor is one that `forward` makes.
        self.weights = {name: x for name, x in self._stored.items() if "lifted_tensor_" not in name}
        declared = self._graph["tensor_values"][self._input]
        if _TYPES.get(declared["dtype"]) not in ("Half", "BFloat16", "Float", "Double"):
            raise Refused("the network's input is not of real numbers")
        self.shape: list[int] | None = [size.get("as_int", -1) for size in declared["sizes"]]
        for node in self._graph["nodes"]:
            aten_operators.check(_operator(node))

    def run(self, x: Tensor, weights: dict[str, Tensor]) -> Any:
        values = {
            ours: weights.get(name) or Tensor(self._stored[name], kept=True) for ours, name in self._names.items()
        }
        values[self._input] = x
        for node in self._graph["nodes"]:
            args, options = [], dict[str, Any]()
            for k, given in enumerate(node["inputs"]):
                if given.get("kind", int(k == 0 or (given["name"] in _OPERANDS and not options))) == 1:
                    args.append(_argument(given["arg"], values))
                else:
                    options[given["name"]] = _argument(given["arg"], values)
            y = aten_operators.call(_operator(node), args, options)
            names = [name for output in node["outputs"] for name in _names(output)]
            values.update(zip(names, y if isinstance(y, list) else [y]))
        return _argument(self._output, values)


def _parts(archive: Archive) -> tuple[Any, dict[str, np.ndarray]]:
    """The program, and its tensors by name."""
    if _EARLIER in archive.files:
        stored = [archive.pickles.get(f"serialized_{part}.pt", {}) for part in ("state_dict", "constants")]
        return json.loads(archive[_EARLIER]), stored[0] | stored[1]
    models = [name[7:-5] for name in archive.files if name.startswith("models/") and name.endswith(".json")]
    if len(models) != 1:
        raise Refused(f"it holds {len(models)} exported programs, and one is needed. Save it by torch.export.save")
    tensors: dict[str, np.ndarray] = {}
    for part in ("weights", "constants"):
        if (name := f"data/{part}/{models[0]}.pt") in archive.files:
            tensors |= archive.pickles.get(name, {})
        else:
            for name, entry in json.loads(archive[f"data/{part}/{models[0]}_{part}_config.json"])["config"].items():
                tensors[name] = _tensor(archive, f"data/{part}/{entry['path_name']}", entry)
    return json.loads(archive[f"models/{models[0]}.json"]), tensors


def _tensor(archive: Archive, part: str, entry: Any) -> np.ndarray:
    if entry["use_pickle"]:
        return archive.unpickled(part)
    meta = entry["tensor_meta"]
    if meta["dtype"] not in _TYPES:
        raise Refused(f"its part {part} has complex or quantised numbers, which NNModel does not support")
    shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    return tensor((archive[part], _TYPES[meta["dtype"]]), meta["storage_offset"]["as_int"], shape, strides)


def _tagged(union: dict[str, Any]) -> tuple[str, Any]:
    ((tag, value),) = union.items()
    return tag.removeprefix("as_"), value


def _operator(node: Any) -> str:
    """With no overload, since the arguments tell those apart."""
    target = node["target"]
    return target.split(".")[3] if target.startswith("torch.ops.aten.") else target.removeprefix("_operator.")


def _names(output: Any) -> list[str | None]:
    tag, value = _tagged(output)
    if tag == "none":
        return [None]
    return [x.get("name") or x["as_name"] for x in (value if isinstance(value, list) else [value])]


def _argument(union: Any, values: dict[Any, Any]) -> Any:
    tag, value = _tagged(union)
    match tag:
        case "none":
            return None
        case "name":
            return values[value]
        case "tensor":
            return values[value["name"]]
        case "float":
            return float(value)  # infinities are text
        case "scalar_type":
            return value - 1  # the schema counts from 1
        case "sym_int" | "sym_float" | "sym_bool" | "optional_tensor":
            return _argument(value, values)
        case "tensors" | "floats" | "sym_ints" | "sym_floats" | "optional_tensors":
            return [_argument({tag[:-1]: item}, values) for item in value]
    if tag not in _LITERALS:
        raise Refused(f"the network has an argument of the kind {tag}, which NNModel does not support")
    return value
