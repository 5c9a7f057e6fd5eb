"""Reading the files that users and stages write, with errors that name the place."""

import contextlib
import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from .task import UserError

MAX_PIXELS = 8192 * 8192


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def load_lines(path: Path) -> dict[str, dict[str, Any]]:
    """The objects of a JSON Lines file, each under its place, such as "demos.jsonl, line 3"."""
    records = {}
    for number, line in enumerate(path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines(), start=1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                records[place] = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{place}: it is not one JSON object ({getattr(error, 'msg', error)})") from None
            if not isinstance(records[place], dict):
                raise UserError(f"{place}: it is not one JSON object")
    return records


def load_records(path: Path) -> dict[str, dict[str, Any]]:
    """The objects of a JSON list or of JSON Lines, each under its place."""
    with open(path, "rb") as file:
        if not file.read(1024).strip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            return load_lines(path)
    return {f"{path}, item {number}": record for number, record in enumerate(load_json(path), start=1)}


def load_csv(path: Path) -> list[dict[str, str]]:
    """The rows of a CSV file with a header, as texts. Empty rows and empty cells at the ends of rows are no data."""
    csv.field_size_limit(2**30)
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            lines = list(file)
        delimiter = max(",;\t", key="".join(lines[:1]).count)  # as a spreadsheet saves them in other locales
        header, *rows = [cells for cells in csv.reader(lines, delimiter=delimiter) if "".join(cells).strip()] or [[]]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} is not a CSV file in UTF-8: {error}") from None
    for number, cells in enumerate(rows, start=1):
        if "".join(cells[len(header) :]).strip():
            raise UserError(f"{path}, row {number}: it has more cells than the header {header}; quote any commas")
    return [dict(zip(header, cells, strict=False)) for cells in rows]


def listed(value: Any) -> list:
    """A field that should be a list. One item may stand for a list of it, and nothing for an empty one."""
    return [] if value in (None, "") else value if isinstance(value, list) else [value]


def flattened(image: Image.Image) -> Image.Image:
    """An RGB copy, with white behind anything transparent."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):  # both run to 65,535
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    elif image.mode in ("I", "F"):  # nothing says what is white, so it must plainly be 255
        low, high = np.asarray(image).min(), np.asarray(image).max()
        if not (low >= 0 and (1 < high <= 255 or high == 0)):
            raise UserError(f"a picture of 32-bit numbers from {low:g} to {high:g} has no clear white; make it 8-bit")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def opened(path: Path | IO[bytes]) -> Iterator[Image.Image]:
    """A picture whose header has been read."""
    name = f"the picture {path}" if isinstance(path, str | Path) else "an embedded picture"
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(f"it is {image.width} x {image.height}; the limit is {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, UserError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read {name}: {error}") from None


def load_picture(path: Path | IO[bytes]) -> Image.Image:
    """A picture as a viewer shows it."""
    with opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return flattened(image)
