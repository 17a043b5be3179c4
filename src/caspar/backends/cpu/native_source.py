"""The C for `native` functions, and for the functions that they call: plain ones, or another package's native ones.

They may have assignments, `if`, `while`, and `for` over a range or a slice. Each value is an int64, or an array: a
parameter, or `filled` at the top level of a function. A global is a constant. C agrees with Python only if
indices and the operands of `//` and `%` are not negative, and a `for` loop's variable is not read after it.
"""

from __future__ import annotations

import ast
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

#: GCC builds it three times sooner at this level, and the loops wait for memory anyway.
PRELUDE = """
#pragma GCC optimize("Og")
typedef long long Int;
void *malloc(__SIZE_TYPE__), free(void *);
static void release(Int **array) { free(*array); }
static Int *filled(Int count, Int value) {
    Int *array = malloc((count + 1) * sizeof(Int));
    for (Int i = 0; array && i < count; i++) array[i] = value;
    return array;
}
static void release32(int **array) { free(*array); }
static int *filled32(Int count, Int value) {
    int *array = malloc((count + 1) * sizeof(int));
    for (Int i = 0; array && i < count; i++) array[i] = value;
    return array;
}
#define INLINE static inline __attribute__((always_inline))
INLINE Int min(Int a, Int b) { return a < b ? a : b; }
INLINE Int max(Int a, Int b) { return a > b ? a : b; }
#define len(array) array##_length
"""
ELEMENTS = {"Indices": "Int", "Indices32": "int"}
OPERATORS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.Mod: "%", ast.USub: "-", ast.Not: "!",
    ast.And: "&&", ast.Or: "||", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip


def c_source(modules: Iterable[str]) -> str:
    definitions: dict[Callable[..., Any], str] = {}
    for module in modules:
        for value in vars(importlib.import_module(module)).values():
            if inspect.isfunction(value) and value.__module__ == module and hasattr(value, "__wrapped__"):
                _Translator(value.__wrapped__, definitions).define("Int")
    return "\n".join([PRELUDE, *definitions.values()])


class _Translator:
    def __init__(self, function: Any, definitions: dict[Callable[..., Any], str]) -> None:
        self.function, self.definitions = function, definitions
        self.arrays = {name: ELEMENTS[kind] for name, kind in function.__annotations__.items() if kind in ELEMENTS}

    def define(self, returns: str) -> None:
        code, (tree,) = self.function.__code__, ast.parse(inspect.getsource(self.function)).body
        body, names = self.block(tree.body), code.co_varnames  # type: ignore[attr-defined]
        parameters = [
            f"{self.arrays[x]} *{x}, Int len({x})" if x in self.arrays else f"Int {x}"
            for x in names[: code.co_argcount]
        ]
        scalars = "".join(f"Int {x}; " for x in names[code.co_argcount :] if x not in self.arrays)
        head = f"{returns} {code.co_name}({', '.join(parameters)})"
        self.definitions[self.function] = f"{head} {{\n{scalars}{body}\nreturn 0;\n}}"

    def block(self, statements: list[ast.stmt]) -> str:
        return "\n".join(map(self.statement, statements))

    def statement(self, node: ast.stmt) -> str:
        c = self.expression
        match node:
            case ast.Expr(ast.Constant()):
                return ""
            case ast.Expr(call):
                return f"if ({c(call)} < 0) return -1;"  # it is out of memory
            case ast.Assign([ast.Name(x)], ast.Call(ast.Name("filled" | "filled32" as name), [count, value])):
                bits = name.removeprefix("filled")
                self.arrays[x] = element = ELEMENTS["Indices" + bits]
                array = f"__attribute__((cleanup(release{bits}))) {element} *{x} = {name}(len({x}), {c(value)});"
                return f"Int len({x}) = {c(count)}; {array} if (!{x}) return -1;"
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                loads = "".join(f"Int t{k}_ = {c(value)}; " for k, value in enumerate(values))
                return "{ " + loads + "".join(f"{c(target)} = t{k}_; " for k, target in enumerate(targets)) + "}"
            case ast.Assign([target], value):
                return f"{c(target)} = {c(value)};"
            case ast.AugAssign(target, op, value):
                return f"{c(target)} {OPERATORS[type(op)]}= {c(value)};"
            case ast.If(test, body, otherwise):
                return f"if ({c(test)}) {{\n{self.block(body)}\n}} else {{{self.block(otherwise)}}}"
            case ast.While(test, body, []):
                return f"while ({c(test)}) {{\n{self.block(body)}\n}}"
            case ast.For(ast.Name(x), ast.Call(ast.Name("range"), [*start, stop]), body, []) if len(start) < 2:
                return self.loop(f"{x} = k_", c(start[0]) if start else "0", c(stop), body)
            case ast.For(ast.Name(x), ast.Subscript(array, ast.Slice(a, b, None)), body, []) if a and b:
                return self.loop(f"{x} = {c(array)}[k_]", c(a), c(b), body)
            case ast.Return(ast.expr() as value):
                return f"return {c(value)};"
            case ast.Break() | ast.Continue():
                return f"{ast.unparse(node)};"
        raise SyntaxError(f"A native function cannot have: {ast.unparse(node)}")

    def loop(self, first: str, start: str, stop: str, body: list[ast.stmt]) -> str:
        return f"for (Int k_ = {start}, stop_ = {stop}; k_ < stop_; k_++) {{\n{first};\n{self.block(body)}\n}}"

    def expression(self, node: ast.expr) -> str:
        c = self.expression
        match node:
            case ast.Constant(int(value)):
                return f"{value:d}LL"
            case ast.Name(x):
                return x if x in self.function.__code__.co_varnames else f"{self.function.__globals__[x]:d}LL"
            case ast.Subscript(array, index):
                return f"{c(array)}[{c(index)}]"
            case ast.UnaryOp(op, a):
                return f"({OPERATORS[type(op)]}{c(a)})"
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                return f"({c(a)} {OPERATORS[type(op)]} {c(b)})"
            case ast.BoolOp(op, values):
                return "(" + f" {OPERATORS[type(op)]} ".join(map(c, values)) + ")"
            case ast.IfExp(test, a, b):
                return f"({c(test)} ? {c(a)} : {c(b)})"
            case ast.Call(ast.Name(name), arguments, []):
                texts = [c(x) for x in arguments]
                if inspect.isfunction(callee := self.function.__globals__.get(name)):
                    _Translator(inspect.unwrap(callee), self.definitions).define("static Int")
                    texts = [f"{x}, len({x})" if x in self.arrays else x for x in texts]
                return f"{name}({', '.join(texts)})"
        raise SyntaxError(f"A native function cannot have: {ast.unparse(node)}")
