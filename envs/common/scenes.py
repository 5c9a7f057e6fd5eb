"""Generated scenes for visual search: coloured tags, each with a print too fine for the overview.

A print repeats every SHRINK pixels and is half black, so all shrink to exactly the same grey.
"""

import functools
import random
from dataclasses import dataclass

import numpy as np
from PIL import Image

SHRINK = 4  # the overview is this many times smaller than the scene
PLACES = {"top left": (1, 1), "top right": (3, 1), "bottom left": (1, 3), "bottom right": (3, 3)}  # in quarters
COLOURS = {"red": (230, 20, 20), "green": (20, 200, 20), "blue": (20, 40, 240), "yellow": (240, 230, 20)}
PRINTS = {
    "rows": lambda x, y: y % 4 < 2,
    "columns": lambda x, y: x % 4 < 2,
    "checks": lambda x, y: (x % 4 < 2) ^ (y % 4 < 2),
    "nothing": lambda x, y: 0.5 + 0 * x,
}


@dataclass
class Tag:
    colour: str
    print: str
    place: str


@functools.cache
def ground(side: int) -> Image.Image:
    """Like sky and soil in a photograph, its shade tells roughly where one is."""
    y, x = np.mgrid[:side, :side] / side
    return Image.fromarray(np.stack([60 + 130 * x, 125 + 0 * x, 190 - 130 * y], axis=-1).astype(np.uint8))


@functools.cache
def tag_picture(colour: str, print: str, side: int) -> Image.Image:
    y, x = np.mgrid[:side, :side]
    image = Image.new("RGB", (side, side), COLOURS[colour])
    border = side // 6 // SHRINK * SHRINK
    fine = Image.fromarray((254 * PRINTS[print](x, y)).astype(np.uint8))
    image.paste(fine.crop((border, border, side - border, side - border)), (border, border))
    return image


def scene(rng: random.Random, side: int) -> tuple[Image.Image, list[Tag]]:
    """A scene whose overview has this side, a multiple of 8, and its tags in random order."""
    image, quarter = ground(side * SHRINK).copy(), side // 4 * SHRINK
    colours, places = rng.sample(list(COLOURS), 4), rng.sample(list(PLACES), 4)
    tags = [Tag(colour, rng.choice(list(PRINTS)), place) for colour, place in zip(colours, places, strict=True)]
    for tag in tags:
        x, y = (quarter * at - quarter // 2 for at in PLACES[tag.place])
        image.paste(tag_picture(tag.colour, tag.print, quarter), (x, y))
    return image, tags
