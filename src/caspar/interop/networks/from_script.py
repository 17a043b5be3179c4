"""A module of TorchScript, scripted or traced, in evaluation mode.

Its file holds its code in a small part of Python's syntax. That is parsed and followed here, and never executed.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from caspar.errors import ModelError
from caspar.interop.networks import aten_operators
from caspar.interop.networks.aten_operators import Tensor, number
from caspar.interop.networks.torch_archive import Archive, Instance, Refused

Scope = dict[str, Any]

#: A loop is written out, so it has at most so many steps.
LONGEST_LOOP = 10_000


class _Global(NamedTuple):
    """A dotted name that is no variable."""

    name: str


class _Module(NamedTuple):
    kind: str
    attributes: Scope
    #: What its weights' names start with.
    prefix: str


def _module(instance: Instance, prefix: str = "") -> _Module:
    own = instance.attributes.items()
    attributes = {name: _module(x, f"{prefix}{name}.") if isinstance(x, Instance) else x for name, x in own}
    return _Module(instance.kind, attributes, prefix)


def _tensors(module: _Module) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in module.attributes.items():
        if isinstance(value, _Module):
            yield from _tensors(value)
        elif isinstance(value, np.ndarray):
            yield module.prefix + name, value


def _steps(n: int) -> range:
    if n > LONGEST_LOOP:
        raise Refused(f"the network has a loop of {n} steps, and NNModel writes out at most {LONGEST_LOOP}")
    return range(n)


def _fail(message: str, kind: str = "") -> None:
    raise ModelError(f"The network raises an error: {message}")


_BUILT_IN: dict[str, Callable[..., Any]] = {
    "int": lambda x: int(number(x)),
    "bool": lambda x: bool(number(x)),
    "float": lambda x: aten_operators.call("item", [x], {}) if isinstance(x, Tensor) else float(x),
    "range": _steps,
    "torch.__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "torch.__derive_index": lambda index, start, step: start + index * step,
    "torch.__is__": operator.is_,
    "torch.__isnot__": operator.is_not,
    "torch.__not__": operator.not_,
    "torch.__contains__": operator.contains,
    "torch.len": lambda x: x.value.shape[0] if isinstance(x, Tensor) else len(x),
    "torch.list": list,
    "torch.append": lambda items, item: items.append(item) or items,
    "torch.device": str,
    "torch.format": lambda text, *values: text.replace("%", "%%").replace("{}", "%s") % values,
    "torch.warn": lambda message, stacklevel=2: None,
    "ops.prim.RaiseException": _fail,
}


def is_script(archive: Archive) -> bool:
    return "constants.pkl" in archive.files


class Script:
    def __init__(self, archive: Archive) -> None:
        #: Classes, their methods, and functions, by their full names.
        self._code: dict[str, Any] = {}
        for part, text in archive.files.items():
            if part.startswith("code/") and part.endswith(".py"):
                self._define(part[5:-3].replace("/", "."), ast.parse(text, part).body)
        self._root, self._constants = _module(archive.pickles["data.pkl"]), archive.pickles["constants.pkl"]
        self.weights = dict(_tensors(self._root))
        self._weights: dict[str, Tensor] = {}
        if (forward := self._code.get(f"{self._root.kind}.forward")) is None:
            raise Refused("the module has no method forward")
        if (inputs := max(len(forward.args.args) - len(forward.args.defaults), 2) - 1) != 1:
            raise Refused(f"one input is needed; it has {inputs}")
        traced = archive.pickles.get("traced_inputs.pkl", {}).get("forward")
        self.shape: list[int] | None = list(traced[0].shape) if traced else None

    def _define(self, prefix: str, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.FunctionDef(name="__setstate__"):
                    raise Refused(f"{prefix} has code to run on loading, in __setstate__, which NNModel does not do")
                case ast.Assign(targets=[ast.Name(id="__forward_hooks__" | "__forward_pre_hooks__")]):
                    raise Refused(f"{prefix} has a forward hook. Remove it first")
                case ast.FunctionDef(name=name):
                    self._code[f"{prefix}.{name}"] = statement
                case ast.ClassDef(name=name, body=body):
                    self._define(f"{prefix}.{name}", body)

    def run(self, x: Tensor, weights: dict[str, Tensor]) -> Any:
        self._weights = weights
        return self._attribute(self._root, "forward")(x)

    def _call(self, function: ast.FunctionDef, /, *args: Any, **options: Any) -> Any:
        names = [x.arg for x in function.args.args]
        scope = {name: self._value(x, {}) for name, x in zip(names[::-1], function.args.defaults[::-1])}
        scope |= dict(zip(names, args)) | options
        self._follow(function.body, scope)
        return scope.get("return")

    def _follow(self, statements: list[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            if "return" in scope:
                return
            match statement:
                case (
                    ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    self._assign(target, self._value(value, scope), scope)
                case ast.If(test=test, body=body, orelse=otherwise):
                    self._follow(body if number(self._value(test, scope)) else otherwise, scope)
                case ast.For(target=target, iter=steps, body=body):
                    for step in tuple(self._value(steps, scope)):
                        self._assign(target, step, scope)
                        self._follow(body, scope)
                case ast.Return(value=ast.expr() as value):
                    scope["return"] = self._value(value, scope)
                case ast.Expr(value=value):
                    self._value(value, scope)
                case ast.Pass():
                    pass
                case _:
                    raise _unsupported(statement)

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(id=name):
                scope[name] = value
            case ast.Tuple(elts=targets):
                for part, item in zip(targets, value, strict=True):
                    self._assign(part, item, scope)
            case _:
                raise Refused(f"the network assigns to {ast.unparse(target)}, so it keeps a state")

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        value = partial(self._value, scope=scope)
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name):
                return scope.get(name, {"inf": math.inf, "nan": math.nan}.get(name, _Global(name)))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return list(map(value, items))
            case ast.Subscript(value=items, slice=index):
                return value(items)[value(index)]
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(value(owner), name)
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, name]):
                return self._attribute(value(owner), value(name))
            case ast.Call(func=ast.Name(id="annotate"), args=[ast.Name(id="int"), typed]):
                return int(number(value(typed)))
            case ast.Call(func=ast.Name(id="annotate" | "unchecked_cast"), args=[_, typed]):
                return value(typed)
            case ast.Call(func=ast.Name(id="uninitialized")):
                return None
            case ast.Call(func=function, args=args, keywords=options):
                return self._function(value(function))(
                    *map(value, args), **{str(x.arg): value(x.value) for x in options}
                )
        raise _unsupported(node)

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner == _Global("CONSTANTS"):
            return _stored(self._constants[int(name[1:])])
        if isinstance(owner, _Global):
            return _Global(f"{owner.name}.{name}")
        if not isinstance(owner, _Module):
            raise Refused(f"the network reads the attribute {name}, which NNModel does not support")
        if name not in owner.attributes:
            return partial(self._call, self._code[f"{owner.kind}.{name}"], owner)
        if isinstance(found := owner.attributes[name], _Module):
            return found
        return False if name == "training" else self._weights.get(owner.prefix + name) or _stored(found)

    def _function(self, function: Any) -> Callable[..., Any]:
        if not isinstance(function, _Global):
            return function
        if (name := function.name) in self._code:
            return partial(self._call, self._code[name])
        short = name.removeprefix("torch.").removeprefix("ops.prim.").removeprefix("ops.aten.")
        return _BUILT_IN.get(name) or (lambda *args, **options: aten_operators.call(short, list(args), options))


def _stored(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_stored, value))  # which cannot be appended to, as a state would be
    return Tensor(value, kept=True) if isinstance(value, np.ndarray) else value


def _unsupported(node: ast.AST) -> Refused:
    return Refused(f"the network's code has `{ast.unparse(node).splitlines()[0]}`, which NNModel does not support")
