"""Write docs/reference.md from the docstrings of the public names: `python scripts/reference.py`."""

import importlib
import inspect
from functools import cached_property
from pathlib import Path

import caspar

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# API reference

`python scripts/reference.py` writes this page from the docstrings. The other pages explain how the parts fit together.
"""
#: A name of `caspar` goes under the first heading that lists its module, or a package that holds it.
SECTIONS = {
    "Symbols and expressions": "model.symbols model.expr model.complex model.vectorize",
    "Functions of expressions": "model.elementwise model.reductions model.shaping model.products model.linalg",
    "Losses, dynamics and geometry": "model",
    "Problems and results": "api execution compiler.lower",
    "Analysis": "analysis",
    "Networks and kernels": "interop compiler",
    "Errors": "errors",
}
MODULES = ("formats", "plots", "profiler", "runtime", "scipy", "torch", "jax")
#: Classes that Caspar makes and returns, so that their constructors are not shown.
RETURNED = "Expr Function Solver Step Result BatchResult Colmap G2o Nl Profile KernelTime"
#: Members that only Caspar's other modules use.
INTERNAL = "add_whole checked like numbers point_ndim stands_for traced"


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("caspar")


def signature(function, skip=0):
    """With no annotations, as most of them are `Any`."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    bound = skip and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
    return str(inspect.Signature(parameters[bound:]))


def members(kind, public_bases):
    """A line for each method and property that has a docstring, unless a public base class lists it."""
    bases = [
        base for base in kind.__mro__[::-1] if is_ours(base) and not any(issubclass(x, base) for x in public_bases)
    ]
    for name, member in {name: x for base in bases for name, x in vars(base).items()}.items():
        function, is_property = getattr(member, "__func__", member), isinstance(member, property | cached_property)
        shown = not name.startswith("_") and name not in INTERNAL.split()
        if shown and (is_property or inspect.isfunction(function)) and function.__doc__:
            call = "" if is_property else signature(function, skip=not isinstance(member, staticmethod))
            yield f"- `{name}{call}`: {' '.join(function.__doc__.split())}"


def entry(name, thing, public):
    assert thing.__doc__, f"{name} has no docstring"
    text = inspect.cleandoc(thing.__doc__)
    if thing.__name__ != name and thing.__name__ in public:
        return f"### `{name}`\n\nAnother name for `{thing.__name__}`.\n"
    if not inspect.isclass(thing):
        return f"### `{name}{signature(thing)}`\n\n{text}\n"
    if thing is caspar.Expr:  # the rest lists the operations, for developers
        text = text.partition("\n\n")[0]
    call = signature(thing.__init__, skip=1) if is_ours(thing.__init__) and name not in RETURNED.split() else ""
    bases = [base for base in thing.__mro__[1:] if public.get(base.__name__) is base]
    parts = [f"### `{name}{call}`", text, *(f"A subclass of `{base.__name__}`." for base in bases[:1])]
    return "\n\n".join([*parts, "\n".join(members(thing, bases))]).rstrip() + "\n"


def public_names(module):
    own = (name for name, x in vars(module).items() if getattr(x, "__module__", None) == module.__name__)
    names = getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]
    return {name: x for name in names if is_ours(x := getattr(module, name))}


def page():
    parts, public = [INTRODUCTION], public_names(caspar)
    left = dict(public)
    for heading, modules in SECTIONS.items():
        prefixes = tuple(f"caspar.{module}" for module in modules.split())
        names = [name for name, thing in left.items() if thing.__module__.startswith(prefixes)]
        parts += [f"## {heading}\n", *(entry(name, left.pop(name), public) for name in names)]
    assert not left, f"SECTIONS has no place for {list(left)}"
    for module in (importlib.import_module(f"caspar.{name}") for name in MODULES):
        public = public_names(module)
        parts += [f"## `{module.__name__}`\n", f"{inspect.getdoc(module)}\n"]
        parts += [entry(name, thing, public) for name, thing in public.items()]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
