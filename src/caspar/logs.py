"""`CASPAR_LOG_LEVEL`. Without it, Caspar leaves logging to the application."""

from __future__ import annotations

import logging
import warnings

from caspar.errors import CasparWarning


def configure_logging(name: str) -> None:
    log = logging.getLogger("caspar")
    try:
        log.setLevel(int(name) if name.isdigit() else name.upper())
    except ValueError:
        message = f"CASPAR_LOG_LEVEL={name} is ignored. Choose from: debug, info, warning, error, critical"
        return warnings.warn(message, CasparWarning, stacklevel=2)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s: %(levelname)s: %(message)s"))
    handler.addFilter(lambda record: not logging.root.handlers)  # an application's own handlers would repeat it
    log.addHandler(handler)
