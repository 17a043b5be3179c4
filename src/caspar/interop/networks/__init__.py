"""`NNModel`: a trained network as a formula."""

from __future__ import annotations

import os
from operator import attrgetter
from typing import Any, Protocol

from caspar.errors import ModelError
from caspar.model.expr import Expr, asexpr
from caspar.model.shaping import concatenate
from caspar.model.symbols import Parameter
from caspar.model.vectorize import vmap


class _Network(Protocol):
    def __call__(self, x: Expr) -> Expr:
        """Of one vector."""

    def mixes_rows(self, n: int) -> bool:
        """Whether its result for one vector of n numbers depends on the others in a batch."""


class NNModel:
    """From a module of PyTorch or an ONNX file. Call it on a vector, or on an array of them along the last axis.

    `parameters` has a `Parameter` for each weight, by the network's name for it. So new weights compile nothing.
    """

    def __init__(self, module_or_path: Any) -> None:
        self.parameters: dict[str, Parameter] = {}
        self._forward: _Network
        if isinstance(module_or_path, str | os.PathLike):
            from caspar.interop.networks.from_onnx import OnnxGraph

            self._forward = OnnxGraph(module_or_path, self._weight)
        elif hasattr(module_or_path, "named_modules"):
            from caspar.interop.networks.from_module import TracedModule

            self._forward = TracedModule(module_or_path, self._weight)
        else:
            raise ModelError(f"NNModel needs a torch.nn.Module or the path of an ONNX file; got {module_or_path!r}")

    def _weight(self, name: str, value: Any) -> Parameter:
        if name not in self.parameters:
            self.parameters[name] = Parameter(name, value=value)
        return self.parameters[name]

    def __call__(self, *inputs: Any) -> Expr:
        """Several inputs are joined end to end."""
        parts = [x if x.ndim else x[None] for x in map(asexpr, inputs)]
        x = parts[0] if len(parts) == 1 else concatenate(parts, -1)
        if x.shape[-1] is None:
            raise ModelError("A network needs vectors of a fixed length")
        if x.ndim > 1 and x.size != x.shape[-1] and self._forward.mixes_rows(x.shape[-1]):
            raise ModelError(
                "The network mixes the rows of a batch, as a softmax along axis 0 does, and NNModel takes each row on "
                "its own. Use the last axis in the network, or call it on one vector at a time"
            )
        return vmap(self)(x) if x.ndim > 1 else self._forward(x)

    def load(self, module: Any) -> None:
        """Take the weights that a module of the same form has now, as after more training."""
        stored = {name: value for name, value in module.state_dict().items() if value.is_floating_point()}
        if strangers := sorted(stored.keys() - self.parameters.keys()):
            raise ModelError(f"The network has no weight {strangers[0]!r}. Make a new NNModel for this module")
        try:
            values = {name: x.checked(attrgetter(name)(module)) for name, x in self.parameters.items()}
        except AttributeError as error:
            raise ModelError(f"The module lacks a weight of the network: {error}. Make a new NNModel for it") from None
        for name, value in values.items():
            self.parameters[name].value = value
