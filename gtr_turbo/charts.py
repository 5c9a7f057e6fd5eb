"""Line charts with bands, as SVG."""

import math
from html import escape
from statistics import mean

Curve = list[tuple[float, float, float, float]]  # x, and the band's bottom, the line and the band's top
COUNTED = ("iteration", "turn")  # axes that have no fractions


def banded(points: dict[int, list[tuple[float, float]]]) -> Curve:
    """Each key's points become their mean, in a band from the lowest to the highest."""
    columns = (zip(*points[key], strict=True) for key in sorted(points))
    return [(mean(xs), min(ys), mean(ys), max(ys)) for xs, ys in columns]


def ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round numbers that enclose a range, at least `least` apart."""
    rough = max(least, (high - low or abs(high) or 1) / 5, 1e-4 * abs(high), 1e-12)
    step = next(s for m in (1, 2, 5, 10) if (s := m * 10 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / step)
    return [i * step for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


def chart(title: str, x_name: str, curves: list[tuple[Curve, str, bool]]) -> str:
    """An SVG of (curve, colour, dashed) lines; empty if there is nothing to draw."""
    points = [point for line, _, _ in curves for point in line]
    if not points:
        return ""
    xs = ticks(0, max(p[0] for p in points), least=int(x_name in COUNTED))
    ys = ticks(min(p[1] for p in points), max(p[3] for p in points))

    def at(x: float, y: float) -> tuple[float, float]:
        return round(52 + 296 * x / xs[-1], 1), round(200 - 172 * (y - ys[0]) / (ys[-1] - ys[0]), 1)

    def path(pairs: list[tuple[float, float]]) -> str:
        return " ".join("{},{}".format(*at(x, y)) for x, y in pairs)

    parts = [f'<text x="52" y="14" font-size="13" font-weight="bold">{escape(title)}</text>']
    parts.append(f'<text x="200" y="234" text-anchor="middle">{x_name}</text>')
    parts += [f'<text x="{at(x, 0)[0]}" y="216" text-anchor="middle">{x:g}</text>' for x in xs]
    for y in ys:
        parts.append(f'<polyline points="{path([(0, y), (xs[-1], y)])}" stroke="#ddd"/>')
        parts.append(f'<text x="46" y="{at(0, y)[1] + 4}" text-anchor="end">{y:g}</text>')
    for line, colour, dashed in curves:
        band = path([(p[0], p[1]) for p in line] + [(p[0], p[3]) for p in reversed(line)])
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{"5 4" if dashed else "none"}"'
        parts.append(f'<polygon points="{band}" fill="{colour}" opacity=".13"/>')
        parts.append(f'<polyline points="{path([(p[0], p[2]) for p in line])}" {stroke}/>')
        dot = f'r="2" stroke="{colour}" fill="{"white" if dashed else colour}"'
        parts += ['<circle cx="{}" cy="{}" {}/>'.format(*at(p[0], p[2]), dot) for p in line]
    attributes = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 360 240" font-size="11" font-family="sans-serif"'
    return f"<svg {attributes}>{''.join(parts)}</svg>"
