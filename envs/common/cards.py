"""Card art, shared by the card games."""

import functools
import re

from PIL import Image, ImageDraw, ImageFont

from .task import UserError

NAMES = dict(enumerate(["A", *map(str, range(2, 11)), "J", "Q", "K"], start=1))
FELT = (22, 101, 52)
CENTRED = {"image_mean": "[0.95, 0.95, 0.95]", "image_std": "[0.5, 0.5, 0.5]"}  # with white near 0, nano reads sooner
Card = tuple[int, int]  # rank 1 to 13, suit 0 to 3; rank 0 lies face down


def value(rank: int) -> int:
    return min(rank, 10)


def picture_size(size: str) -> tuple[int, int]:
    """Read `300` or `112x28` as (width, height)."""
    match = re.fullmatch(r"(\d+)(?:x(\d+))?", size)
    sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not all(28 <= side <= 4096 for side in sides):
        raise UserError(f"the option size={size} must be a side or WIDTHxHEIGHT, from 28 to 4096 pixels")
    return sides


@functools.lru_cache(maxsize=512)
def face(card: Card, width: int, height: int) -> Image.Image:
    """One card on felt, drawn on a 120 x 120 grid and then fitted to the cell."""
    rank, suit = card
    image = Image.new("RGB", (120, 120), FELT)
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((12, 3, 108, 117), radius=10, fill="white" if rank else (40, 60, 150), outline="black")
    if rank:
        ink = (200, 20, 30) if suit < 2 else (15, 15, 15)
        draw.text((60, 40), NAMES[rank], ink, ImageFont.load_default(66), anchor="mm", stroke_width=1)
        lobes, polygon = [
            ([], [(60, 76), (74, 94), (60, 112), (46, 94)]),  # diamond
            ([(52, 87), (68, 87)], [(44, 91), (76, 91), (60, 111)]),  # heart
            ([(52, 97), (68, 97)], [(60, 76), (76, 93), (61, 99), (66, 112), (54, 112), (59, 99), (44, 93)]),  # spade
            ([(60, 84), (50, 97), (70, 97)], [(60, 88), (66, 112), (54, 112)]),  # club
        ][suit]
        draw.polygon(polygon, fill=ink)
        for centre in lobes:
            draw.circle(centre, 8.5, fill=ink)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def table(rows: list[list[Card]], size: tuple[int, int], columns: int = 1) -> Image.Image:
    """Rows of cards, in equal cells that fill the picture."""
    image = Image.new("RGB", size, FELT)
    width, height = size[0] // max(columns, *map(len, rows)), size[1] // len(rows)
    for y, row in enumerate(rows):
        for x, card in enumerate(row):
            image.paste(face(card, width, height), (x * width, y * height))
    return image
