"""The chart of start-up phases, as SVG."""

from collections.abc import Mapping

_COLOURS = ("#4c78a8", "#f58518", "#54a24b", "#b279a2", "#e45756", "#72b7b2")
_LEFT, _BAR_WIDTH, _ROW = 170, 520, 34
_SMALLEST_PHASE_SECONDS = 0.3


def draw(bars: Mapping[str, float], phases: Mapping[str, Mapping[str, float]]) -> str:
    """`bars` holds each row's total seconds; `phases` splits those rows that it names."""
    scale = _BAR_WIDTH / max(bars.values())
    longest = {
        name: max(row[name] for row in phases.values()) for name in next(iter(phases.values()))
    }
    names = [name for name, seconds in longest.items() if seconds >= _SMALLEST_PHASE_SECONDS]
    colours = dict(zip(names, _COLOURS, strict=False))
    parts = [_text(10, 22, "Process start to first result, median seconds")]
    for row, (label, total) in enumerate(bars.items()):
        left, top = float(_LEFT), 36 + row * _ROW
        parts += [_text(10, top + 17, label), _box(left, top, total * scale, 24, "#bab0ac")]
        for name, colour in colours.items() if label in phases else ():
            parts.append(_box(left, top, phases[label][name] * scale, 24, colour))
            left += phases[label][name] * scale
        parts.append(_text(_LEFT + total * scale + 6, top + 17, f"{total:.1f}"))
    top = 44 + len(bars) * _ROW
    for place, (name, colour) in enumerate({**colours, "the rest": "#bab0ac"}.items()):
        left = _LEFT + place * 85
        parts += [_box(left, top, 12, 12, colour), _text(left + 16, top + 11, name)]
    height = top + 26
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, _box(0, 0, 760, height, "white"), *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y}">{text}</text>'
