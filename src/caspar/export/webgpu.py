"""An ES module for WebGPU: the shaders and their dispatches as data, and a runtime that does what `Machine` does.

It asks for no more than every adapter has, so float64 is emulated.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from caspar.backends.webgpu import WebGpu, machine
from caspar.backends.webgpu.code import TRIPS
from caspar.backends.webgpu.layout import Capabilities, Layout, check_atomics, prelude, stored_as, writes
from caspar.backends.webgpu.source import shader_code
from caspar.errors import ModelError
from caspar.execution.outcome import STATUS
from caspar.execution.progress import OUTCOME, Reason
from caspar.export.image import Image, Unbuilt
from caspar.export.origins import Moves
from caspar.export.tables import TEMPLATES
from caspar.ir.program.language import Buffer
from caspar.outputs import FileName, folder_aside


def device() -> Unbuilt:
    """Browsers allow a barrier only where they can prove that all threads reach it, so a team has one lane."""
    backend = Unbuilt(1, None, WebGpu.trips)
    backend.name, backend.methods = WebGpu.name, WebGpu.methods
    return backend


class _Module:
    def __init__(self, image: Image) -> None:
        self._image, self.data, space = image, bytearray(), image.space
        space[image.executable.progress.room] = 1  # the clock runs only while there is a trace
        space.store_variables()
        check_atomics(code := shader_code(image.executable.program), Capabilities())
        lengths = {x: len(array) for x, array in space.arrays.items()} | {x: x.size.value for x in code.control}
        self._layout = Layout(code, lengths, space.size, Capabilities())

    def _stored(self, array: np.ndarray) -> list[int]:
        """The first byte and the last, in the file of data."""
        start = len(self.data)
        self.data += np.ascontiguousarray(array).tobytes() + bytes(-array.nbytes % 8)
        return [start, start + array.nbytes]

    def _place(self, buffer: Buffer) -> dict[str, int]:
        bank, offset = self._layout.span(buffer)
        return {"bank": bank, "offset": offset, "size": self._layout.lengths[buffer] * stored_as(buffer).itemsize}

    def _inputs(self, values: dict[Any, np.ndarray], moves: Moves) -> dict[str, Any]:
        """Some arrays end to end; and for each buffer that holds copies, runs of (place, length, entry)."""
        sizes, holders = [value.size for value in values.values()], []
        for buffer, (places, entries) in moves.items():
            cuts = np.flatnonzero((np.diff(places, prepend=-9) != 1) | (np.diff(entries, prepend=-9) != 1))
            runs = np.stack([places[cuts], np.diff(cuts, append=len(places)), entries[cuts]], 1).astype(np.uint32)
            if buffer in self._layout.places:
                whole = len(places) == self._layout.lengths[buffer]
                around = self._stored(self._image.space.arrays[buffer][: 0 if whole else None])
                holders.append(self._place(buffer) | {"runs": self._stored(runs), "around": around})
        first = np.concatenate([[], *(value.ravel() for value in values.values())])
        arrays = [
            {"name": x.name, "shape": value.shape, "start": start, "size": value.size}
            for (x, value), start in zip(values.items(), accumulate(sizes, initial=0))
        ]
        return {"arrays": arrays, "first": self._stored(first), "holders": holders}

    def program(self) -> dict[str, Any]:
        image, layout, code, progress = self._image, self._layout, self._layout.code, self._image.executable.progress
        arrays, apart = image.space.arrays, {*code.control, code.state, *image.unknowns, *image.parameters}
        filled = [x for x in layout.places if x not in apart and arrays[x].any()]
        shaders = [(x, layout.banks(x)) for x in code.shaders]
        limits = image.limits._asdict()
        return {
            "prelude": prelude(Capabilities()),
            "shaders": [
                {"source": layout.source(x), "banks": [*banks], "writes": [*map(writes, banks.values())]}
                | {"workgroups": layout.workgroups(x)}
                for x, banks in shaders
            ],
            "blocks": [
                block._asdict() | {"arguments": [layout.arguments(k, code.shaders[x]) for x in block.shaders]}
                for k, block in enumerate(code.blocks)
            ],
            "banks": layout.bytes,
            "filled": [
                self._place(x) | {"data": self._stored(arrays[x].astype(stored_as(x))), "changes": x in code.written}
                for x in filled
            ],
            "unknowns": self._inputs(image.start, image.unknowns),
            "parameters": self._inputs(image.free, image.parameters),
            "state": self._place(code.state) | {"data": self._stored(image.space.state)},
            **{name: self._place(getattr(code.control, name)) for name in ("counter", "clock", "fault")},
            "request": self._place(progress.request),
            "limits": {name: getattr(progress, name).slot for name in limits},
            "outcome": OUTCOME,
            "statuses": {int(reason): str(status) for reason, status in STATUS.items()},
            "cancelled": int(Reason.CANCELLED),
            "pace": {"trips": TRIPS, "fewest": machine.FEWEST, "most": machine.MOST, "blocks": machine.SUBMITTED}
            | {"patience": machine.PATIENCE},
            "bytes": len(self.data),
        }


def write(folder: FileName, name: str, image: Image) -> None:
    if twice := [text for text, count in Counter(x.name for x in image.start).items() if count > 1]:
        raise ModelError(f"Several unknowns are named {twice[0]!r}, and a browser knows them by their names")
    module, files = _Module(image), {"webgpu.js": f"{name}.js"}
    if not os.path.lexists(Path(folder, "index.html")):  # one that is there may be the user's
        files["webgpu.html"] = "index.html"
    words = {"@name@": name, "@program@": json.dumps(module.program(), separators=(",", ":"), allow_nan=False)}
    with folder_aside(folder) as aside:
        for template, path in files.items():
            text = (TEMPLATES / template).read_text(encoding="utf-8")
            for word, value in words.items():  # the user's names come last, so nothing in them is replaced
                text = text.replace(word, value)
            (aside / path).write_text(text, encoding="utf-8")
        (aside / f"{name}.bin").write_bytes(module.data)
