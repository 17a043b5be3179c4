"""`NNModel`: a trained network as a formula."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from caspar.compiler.lower.values import value_of
from caspar.errors import ModelError
from caspar.interop.networks.layers import agree, samples
from caspar.interop.networks.sources import is_saved, read
from caspar.model.expr import Expr, asexpr
from caspar.model.shaping import concatenate
from caspar.model.symbols import Parameter
from caspar.model.vectorize import vmap


class NNModel:
    """From a module of PyTorch, or a file of `torch.export`, TorchScript or ONNX.

    Call it on a vector, or on an array of them along the last axis.
    `parameters` has a `Parameter` for each weight, by the network's name for it. So new weights compile nothing.
    """

    def __init__(self, module_or_path: Any) -> None:
        self.parameters: dict[str, Parameter] = {}
        self._forward = read(module_or_path, self._weight)
        #: Of the vectors that it has been called on.
        self._lengths: set[int] = set()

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
        y = vmap(self)(x) if x.ndim > 1 else self._forward(x)
        self._lengths.add(x.shape[-1])
        return y

    def load(self, module: Any) -> None:
        """Take the weights that a module or a file of the same form has now, as after more training."""
        values = self._from_saved(module) if is_saved(module) else self._from_module(module)
        for name, value in values.items():
            self.parameters[name].value = value

    def _from_module(self, module: Any) -> dict[str, Any]:
        if not hasattr(module, "state_dict"):
            raise ModelError(f"`load` needs a torch.nn.Module or the path of a file; got a {type(module).__name__}")
        stored = {name: value for name, value in module.state_dict().items() if value.is_floating_point()}
        if strangers := sorted(stored.keys() - self.parameters.keys()):
            raise ModelError(f"The network has no weight {strangers[0]!r}. Make a new NNModel for this module")
        try:
            return {name: x.checked(attrgetter(name)(module)) for name, x in self.parameters.items()}
        except AttributeError as error:
            raise ModelError(f"The module lacks a weight of the network: {error}. Make a new NNModel for it") from None

    def _from_saved(self, source: Any) -> dict[str, Any]:
        other = NNModel(source)
        if strangers := sorted(other.parameters.keys() ^ self.parameters.keys()):
            lacking = "file" if strangers[0] in self.parameters else "network"
            raise ModelError(f"The {lacking} has no weight {strangers[0]!r}. Make a new NNModel for this file")
        values = {name: x.checked(other.parameters[name].value) for name, x in self.parameters.items()}
        # A file also holds numbers that are no weights: all of them, if it is frozen.
        for n in self._lengths:
            x, weights = samples(3, n), {self.parameters[name]: value for name, value in values.items()}
            if not all(agree(value_of(self(row), weights), value_of(other(row), {})) for row in x):
                raise ModelError(
                    "The file differs from the network in more than its weights. Make a new NNModel for it"
                )
        if not self._lengths:
            self._forward = read(source, self._weight)
        return values
