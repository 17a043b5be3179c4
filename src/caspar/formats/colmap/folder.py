"""The files of a sparse model, checked against each other."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from caspar.errors import FormatError
from caspar.formats.colmap.cameras import MODELS
from caspar.formats.colmap.cursors import Binary, Cursor, Text
from caspar.formats.files import COMPRESSORS, read_bytes, read_chunks

NEEDED, OF_RIGS = ("cameras", "images", "points3D"), ("rigs", "frames")
FORMS = (".bin", ".txt")
SENSORS = {"CAMERA": 0, "IMU": 1}
NO_POINT = -1


def files_in(folder: Path, form: str) -> dict[str, Path]:
    """`form` is ".bin" or ".txt". A plain file goes before a compressed one."""
    paths = ((name, folder / f"{name}{form}{more}") for more in (*COMPRESSORS, "") for name in (*NEEDED, *OF_RIGS))
    return {name: path for name, path in paths if path.is_file()}


def form_of(folder: Path) -> str | None:
    return next((form for form in FORMS if files_in(folder, form).keys() >= set(NEEDED)), None)


class Folder:
    """`binaries` has each file's bytes. `keypoints` has each image's pixels (n, 2), and the ids of their points."""

    def __init__(self, path: Path, max_bytes: float) -> None:
        if (form := form_of(path)) is None:
            raise FormatError(path, None, _why_no_model(path))
        self.path, self.form = path, form
        self.binaries, files = dict[str, bytes | bytearray](), files_in(path, form)
        if len(files.keys() & set(OF_RIGS)) == 1:
            raise FormatError(path, None, f"rigs{form} and frames{form} go together, and one is missing")
        self.keypoints: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.image_ids: dict[str, int] = {}
        self._ids = {kind: dict[int, Any]() for kind in ("camera", "image", "point", "rig", "frame")}
        self._unclaimed: dict[int, np.ndarray] = {}
        self._framed: set[int] = set()
        readers = self._camera, self._image, self._point, self._rig, self._frame
        for name, read in zip((*NEEDED, *OF_RIGS)[: len(files)], readers):
            file = files[name]
            if form == ".bin":
                self._cursor: Cursor = Binary(file, read_bytes(file, max_bytes))
            else:
                self._cursor = Text(file, "".join(read_chunks(file, max_bytes)))
            if not len([read() for _ in self._cursor.records()]):
                raise self._cursor.refusal("the file is empty: it has no records")
            self.binaries[name] = self._cursor.data
        for image, points in self._unclaimed.items():
            if len(left := points[points != NO_POINT]):
                cause = "whose track lacks it" if left[0] in self._ids["point"] else "which does not exist"
                raise FormatError(files["images"], None, f"image {image} has a keypoint of point {left[0]}, {cause}")
            if "frames" in files and image not in self._framed:
                raise FormatError(files["frames"], None, f"image {image} is in no frame")

    def _require(self, condition: Any, cause: str) -> None:
        if not condition:
            raise self._cursor.refusal(cause)

    def _new(self, kind: str, field: str = "I") -> int:
        (number,) = self._cursor.take(field)
        self._require(number not in self._ids[kind], f"{kind} {number} is repeated")
        self._ids[kind][number] = None
        return number

    def _known(self, kind: str, number: int, user: str) -> Any:
        self._require(number in self._ids[kind], f"{user} names {kind} {number}, which does not exist")
        return self._ids[kind][number]

    def _pose(self) -> None:
        self._require(any(self._cursor.take("ddddddd")[:4]), "a quaternion is zero")

    def _camera(self) -> None:
        camera, model = self._new("camera"), self._cursor.choice({name: x.number for name, x in MODELS.items()})
        if model not in MODELS:
            cause = f"camera {camera} has the model {_model_name(model)}, which is not supported"
            raise self._cursor.refusal(f"{cause}. These are: {', '.join(MODELS)}")
        self._cursor.take("QQ" + "d" * len(MODELS[str(model)].parts))

    def _image(self) -> None:
        image = self._new("image")
        self._pose()
        (camera,) = self._cursor.take("I")
        self._known("camera", camera, f"image {image}")
        self._ids["image"][image] = camera
        self.image_ids[self._cursor.name()] = image
        x, y, points = self._cursor.rows("ddq")
        self.keypoints[image], self._unclaimed[image] = (pixels := np.column_stack([x, y]), points), points.copy()
        self._require(np.isfinite(pixels).all(), f"a keypoint of image {image} is not finite")

    def _point(self) -> None:
        point = self._new("point", "q")
        self._cursor.take("dddBBBd")
        for image, index in zip(*(column.tolist() for column in self._cursor.rows("II"))):
            self._known("image", image, f"point {point}")
            points = self._unclaimed[image]
            if index >= len(points) or points[index] != point or point == NO_POINT:
                raise self._cursor.refusal(f"point {point} names keypoint {index} of image {image}, which is not of it")
            points[index] = NO_POINT

    def _sensor(self, user: str) -> tuple[str | int, int]:
        kind, (number,) = self._cursor.choice(SENSORS), self._cursor.take("I")
        self._require(kind in SENSORS, f"{user} has a sensor of the unknown type {kind!r:.40}")
        if kind == "CAMERA":
            self._known("camera", number, user)
        return kind, number

    def _rig(self) -> None:
        rig = self._new("rig")
        self._ids["rig"][rig] = placed = set()
        for k in range(*self._cursor.take("I")):
            sensor = self._sensor(f"rig {rig}")
            if k and not self._cursor.take("B")[0]:
                continue
            if k:
                self._pose()
            placed.add(sensor)

    def _frame(self) -> None:
        frame = f"frame {self._new('frame')}"
        placed: Container[Any] = self._known("rig", self._cursor.take("I")[0], frame)
        self._pose()
        for _ in range(*self._cursor.take("I")):
            (kind, camera), (image,) = self._sensor(frame), self._cursor.take("Q")
            if kind == "CAMERA":
                taken_by = self._known("image", image, frame)
                self._require(taken_by == camera, f"{frame} gives image {image} another camera")
                self._require((kind, camera) in placed, f"{frame} has camera {camera}, for which its rig has no pose")
                self._require(image not in self._framed, f"image {image} is in two frames")
                self._framed.add(image)


def _model_name(model: str | int) -> str:
    import pycolmap

    names = {int(number): name for name, number in pycolmap.CameraModelId.__members__.items()}
    return str(names.get(model, model) if isinstance(model, int) else model)[:40]


def _why_no_model(path: Path) -> str:
    inside = (x for pattern in ("*", "sparse/*") for x in sorted(path.glob(pattern)))
    if models := [str(x) for x in inside if form_of(x)]:
        return f"this folder is no COLMAP model, but it holds some. Name one of: {', '.join(models)}"
    form = max(FORMS, key=lambda form: len(files_in(path, form)))
    missing = [f"{name}{form}" for name in NEEDED if name not in files_in(path, form)]
    return f"this folder is no COLMAP model, in text or binary: it lacks {', '.join(missing)}"
