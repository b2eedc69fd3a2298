"""The ranking as an SVG: a bar for each variant, with a dot for each repeat."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from html import escape

from proxy.tools.sweep.figures import Row, number
from proxy.tools.sweep.results import Goal

MOST_BARS = 60
_ROW, _TOP, _FIGURE, _BARS, _MARGIN = 34, 84, 64, 540, 16
_LETTER = 7.3  # the width of one in the labels' font
_LONGEST_LABEL = 56
_BEST, _TIED, _BEATEN, _DROPPED = "#1b7f5c", "#7cc4a8", "#9db4cc", "#d5dbe1"
_LEGEND = {"best": _BEST, "within its noise": _TIED, "behind": _BEATEN, "dropped early": _DROPPED}


def plot(model: str, goal: Goal, every: Sequence[Row]) -> str:
    rows = [r for i, r in enumerate(every) if i < MOST_BARS or r.result.variant.is_baseline]
    longest = min(_LONGEST_LABEL, max(len(row.result.variant.label) for row in rows))
    left = _MARGIN + _FIGURE + round(longest * _LETTER)
    width, bottom = left + _BARS + 2 * _MARGIN, _TOP + _ROW * len(rows)
    most = max((x for row in rows for x in goal.scores(row.result.samples)), default=1)
    scale = _BARS / most
    title = f"{model}: {goal.unit}"
    if len(rows) < len(every):
        title += f", the best {MOST_BARS} of {len(every)}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 36}" '
        f'viewBox="0 0 {width} {bottom + 36}" font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(_MARGIN, 28, title, 'font-size="17" font-weight="bold"'),
        *_legend(),
    ]
    for tick in _ticks(most):
        x = left + tick * scale
        parts.append(f'<path d="M{x:.1f} {_TOP - 6}V{bottom}" stroke="#e4e7ea"/>')
        parts.append(_text(x, bottom + 18, f"{tick:g}", 'text-anchor="middle" fill="#555"'))
    for index, row in enumerate(rows):
        parts += _bar(row, goal, left, _TOP + _ROW * (index + 0.5), scale)
    return "\n".join([*parts, "</svg>\n"])


def _legend() -> Iterator[str]:
    x = _MARGIN
    for name, colour in _LEGEND.items():
        yield f'<rect x="{x}" y="44" width="12" height="12" fill="{colour}"/>'
        yield _text(x + 17, 54, name)
        x += 40 + 6 * len(name)
    yield f'<circle cx="{x + 6}" cy="50" r="2.5" opacity="0.6"/>'
    yield _text(x + 17, 54, "one repeat")


def _bar(row: Row, goal: Goal, left: int, y: float, scale: float) -> Iterator[str]:
    label = row.result.variant.label
    lines = textwrap.wrap(label, _LONGEST_LABEL, max_lines=2, break_on_hyphens=False)
    for index, line in enumerate(lines):
        at = y + 4 + 13 * (index - (len(lines) - 1) / 2)
        yield _text(left - _FIGURE, at, line, 'text-anchor="end" font-family="monospace"')
    if not row.score:
        yield _text(left + 6, y + 4, textwrap.shorten(row.status, 80), 'fill="#b3261e"')
        return
    behind = _DROPPED if row.status == "dropped" else _BEATEN
    colour = _BEST if row.rank == 1 else _TIED if row.is_tied else behind
    length = row.score * scale
    yield f'<rect x="{left}" y="{y - 10}" width="{length:.1f}" height="20" fill="{colour}"/>'
    for score in goal.scores(row.result.samples):
        yield f'<circle cx="{left + score * scale:.1f}" cy="{y}" r="2.5" opacity="0.6"/>'
    yield _text(left - 8, y + 4, number(row.score), 'text-anchor="end" font-weight="bold"')


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * n for n in (1, 2, 5, 10) if most / (power * n) <= 6)
    return [step * n for n in range(int(most / step) + 1)]


def _text(x: float, y: float, text: str, style: str = "") -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable)}</text>'
