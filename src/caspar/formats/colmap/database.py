"""The `pose_priors` of a COLMAP database. pycolmap is not used to open it, as it migrates what it opens."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from caspar.errors import FormatError
from caspar.formats.files import FileName

CAMERA = 0
UNDEFINED, WGS84, CARTESIAN = -1, 0, 1


def positions_in(path: FileName) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each image's name, position and covariance. Latitudes and longitudes become metres east, north and up."""
    try:
        names, rows = _read(path)
    except OSError as error:
        raise FormatError(path, None, error.strerror or str(error)) from None
    except sqlite3.Error as error:
        raise FormatError(path, None, f"this is no COLMAP database: {error}") from None
    rows = [row for row in rows if np.isfinite(_numbers(path, row, "position", 3)).all()]
    positions, systems = [_numbers(path, row, "position", 3) for row in rows], {x["coordinate_system"] for x in rows}
    if systems == {WGS84}:
        positions = _east_north_up(path, np.array(positions))
    elif WGS84 in systems:
        raise FormatError(path, None, "some of its positions are latitudes and longitudes, and some are not")
    elif unknown := systems - {UNDEFINED, CARTESIAN}:
        raise FormatError(path, None, f"the coordinate system {unknown.pop()!r} is neither WGS84 nor Cartesian")
    for row, position in zip(rows, positions):
        covariance = _numbers(path, row, "position_covariance", 9).reshape(3, 3)
        covariance = np.eye(3) if np.isnan(covariance).all() else covariance
        if not np.isfinite(covariance).all() or np.linalg.eigvalsh(covariance)[0] <= 0:
            raise FormatError(path, None, f"the covariance of image {row['image_id']} is not positive definite")
        yield names.get(row["image_id"], ""), position, covariance


def _read(path: FileName) -> tuple[dict[int, str], list[dict[str, Any]]]:
    """Even a read-only connection makes files beside a database. An immutable one makes none, but is blind to the
    write-ahead log and the journal, so a database that has either is read from a copy."""
    files = [file := Path(path).resolve(strict=True), Path(f"{file}-wal"), Path(f"{file}-journal")]

    def stamps() -> dict[Path, tuple[int, int]]:
        return {x: (x.stat().st_size, x.stat().st_mtime_ns) for x in files if x.exists() and x.stat().st_size}

    before = stamps()
    if before.keys() <= {file}:
        tables = _tables(path, f"{file.as_uri()}?mode=ro&immutable=1")
    else:
        with tempfile.TemporaryDirectory() as folder:
            for part in before:
                shutil.copyfile(part, Path(folder, part.name))
            tables = _tables(path, Path(folder, file.name).as_uri())
    if stamps() != before:
        raise FormatError(path, None, "it changed while it was read. Wait until COLMAP has finished with it")
    return tables


def _tables(path: FileName, uri: str) -> tuple[dict[int, str], list[dict[str, Any]]]:
    """COLMAP 3 has a row for each image, at first with no covariance. COLMAP 4 has rows for any sensor."""
    with closing(sqlite3.connect(uri, uri=True)) as database:
        database.text_factory, database.row_factory = lambda text: text.decode(errors="replace"), sqlite3.Row
        names = dict(database.execute("SELECT image_id, name FROM images"))
        if not (columns := {column["name"] for column in database.execute("PRAGMA table_info(pose_priors)")}):
            raise FormatError(path, None, "it has no table pose_priors. Give the positions as lines of NAME X Y Z")
        image = "image_id" if "image_id" in columns else "corr_data_id"
        covariance = "position_covariance" if "position_covariance" in columns else "NULL AS position_covariance"
        cameras = "" if "image_id" in columns else f"WHERE corr_sensor_type = {CAMERA}"
        fields = f"{image} AS image_id, position, coordinate_system, {covariance}"
        return names, list(map(dict, database.execute(f"SELECT {fields} FROM pose_priors {cameras} ORDER BY rowid")))


def _numbers(path: FileName, row: dict[str, Any], column: str, count: int) -> np.ndarray:
    """NaN where there are none, as COLMAP writes it."""
    if not (blob := row[column]):
        return np.full(count, np.nan)
    if not isinstance(blob, bytes) or len(blob) != 8 * count:
        raise FormatError(path, None, f"the {column} of image {row['image_id']} is not {count} numbers in float64")
    return np.frombuffer(blob, "<f8")


def _east_north_up(path: FileName, places: np.ndarray) -> list[np.ndarray]:
    """From the first of them."""
    import pycolmap

    if (latitude := abs(places[:, 0]).max()) > 90:
        raise FormatError(path, None, f"its positions are marked as WGS84, but {latitude:g} is no latitude")
    return list(pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84).ellipsoid_to_enu(places, *places[0]))
