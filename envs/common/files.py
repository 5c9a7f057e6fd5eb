"""Reading the files that users and stages write, with errors that name the place."""

import contextlib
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


def load_lines(path: Path) -> list[dict[str, Any]]:
    """The objects of a JSON Lines file."""
    records = []
    for number, line in enumerate(path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines(), start=1):
        if line.strip():
            broken = f"{path}, line {number}: it is not one JSON object"
            try:
                records.append(json.loads(line))
            except (ValueError, RecursionError) as error:
                raise UserError(f"{broken} ({getattr(error, 'msg', error)})") from None
            if not isinstance(records[-1], dict):
                raise UserError(broken)
    return records


def listed(value: Any) -> list:
    """A field that should be a list. One item stands for a list of it, and nothing for none."""
    return [] if value in (None, "") else value if isinstance(value, list) else [value]


def flattened(image: Image.Image, name: str = "a picture") -> Image.Image:
    """An RGB copy, with white behind anything transparent."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):  # both run to 65,535
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    elif image.mode in ("I", "F"):  # nothing says what is white, so it must plainly be 255
        low, high = np.asarray(image).min(), np.asarray(image).max()
        if not (low >= 0 and (1 < high <= 255 or high == 0)):
            raise UserError(f"{name} of 32-bit numbers from {low:g} to {high:g} has no clear white; make it 8-bit")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def opened(path: Path | IO[bytes], raising: type[Exception] = UserError) -> Iterator[Image.Image]:
    """A picture whose header has been read."""
    name = f"the picture {path}" if isinstance(path, str | Path) else "an embedded picture"
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(f"it is {image.width} x {image.height}; the limit is {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, UserError, Image.DecompressionBombError) as error:
        raise raising(f"cannot read {name}: {error}") from None


def load_picture(path: Path | IO[bytes], raising: type[Exception] = UserError) -> Image.Image:
    """A picture as a viewer shows it. A task raises OSError, which loses only the episode."""
    with opened(path, raising) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return flattened(image)
