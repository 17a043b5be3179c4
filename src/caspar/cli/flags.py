"""The flags that commands share, and those that need parsing."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from caspar.api.defaults import Defaults
from caspar.api.settings import check_setting
from caspar.backends.choose import TARGETS
from caspar.errors import ModelError, unknown_name
from caspar.model.losses import Cauchy, Graduated, Huber, Loss, SoftL1, Tukey

LOSSES = {loss.__name__.lower(): loss for loss in (Huber, Cauchy, SoftL1, Tukey, Graduated)}

Target = Annotated[str | None, typer.Option(metavar="T", help=f"Where to solve: {', '.join(TARGETS)}.")]
Dtype = Annotated[str | None, typer.Option(metavar="D", help="float64, or float32 for mixed precision.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]


def given(**flags: str | None) -> dict[str, Any]:
    """The arguments of `compile` that were given, checked. The others are left to `caspar.yaml` and the environment."""
    Defaults()
    for name, value in (settings := {name: value for name, value in flags.items() if value is not None}).items():
        check_setting(name, value)
    return settings


def parse_loss(text: str) -> Loss:
    """From NAME or NAME:SCALE."""
    name, colon, scale = text.lower().partition(":")
    if name not in LOSSES:
        raise unknown_name("loss", name, LOSSES)
    try:
        return LOSSES[name](float(scale) if colon else 1.0)
    except ValueError:
        raise ModelError(f"A loss's scale must be a positive number, as in {name}:1.0; got {scale!r}") from None
