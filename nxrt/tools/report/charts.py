"""The charts of the reports, as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nxrt.tools.report.markup import element, text_element
from nxrt.tools.report.wording import clip, duration

_WIDTH = 900
_LEGEND = 24


@dataclass(frozen=True)
class Bar:
    seconds: float
    height: float
    """From 0 to 1."""
    colour: str
    tip: str


@dataclass(frozen=True)
class Ratio:
    label: str
    low: float
    median: float
    high: float
    colour: str


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[tuple[int, float]]
    """(size, seconds), both above 0, by rising size."""
    colour: str
    dashes: str = ""
    """An SVG dash pattern, for a limit. A measurement has a solid line with dots."""


def timeline(bars: Sequence[Bar], legend: Mapping[str, str]) -> str:
    """Bars side by side, each as wide as its time, on a pale band of full height."""
    left, top, height = 40, _LEGEND + 8, 120
    total, span = sum(bar.seconds for bar in bars) or 1.0, _WIDTH - left - 2
    parts = [_legend(legend, left)]
    for share in (0, 0.5, 1):
        y = top + height * (1 - share)
        parts.append(element("path", d=f"M{left} {y}h{span}", class_="grid"))
        parts.append(_label(f"{share:.0%}", left - 6, y + 4, "end"))
    for share, anchor in (
        (0, "start"),
        (0.25, "middle"),
        (0.5, "middle"),
        (0.75, "middle"),
        (1, "end"),
    ):
        moment = duration(total * share) if share else "0"
        parts.append(_label(moment, left + span * share, top + height + 15, anchor))
    x = float(left)
    for bar in bars:
        width, filled = span * bar.seconds / total, max(height * min(bar.height, 1), 2.0)
        place = {"x": x, "width": width - 1 if width > 4 else max(width, 0.1), "fill": bar.colour}
        band = element("rect", y=top, height=height, fill_opacity="0.16", **place)
        solid = element("rect", y=top + height - filled, height=filled, **place)
        parts.append(element("g", text_element("title", bar.tip), band, solid))
        x += width
    return _chart(top + height + 22, parts)


def ratios(rows: Sequence[Ratio], legend: Mapping[str, str]) -> str:
    """Bars that grow from 1 on a logarithmic scale, with a whisker for the spread."""
    labels = [clip(row.label, 56) for row in rows]
    left, top, pitch = 24 + 6.6 * max(map(len, labels)), _LEGEND + 6, 22
    first = min(math.floor(math.log2(min(row.low for row in rows))), -1)
    last = max(math.ceil(math.log2(max(row.high for row in rows))), 1)
    bottom = top + pitch * len(rows)

    def place(ratio: float) -> float:
        return left + (_WIDTH - left - 50) * (math.log2(ratio) - first) / (last - first)

    parts = [_legend(legend, left)]
    for power in range(first, last + 1):
        x, line = place(2.0**power), "grid" if power else "edge"
        parts.append(element("path", d=f"M{x:.1f} {top}V{bottom}", class_=line))
        tick = f"{2**power}×" if power >= 0 else f"1/{2**-power}"
        parts.append(_label(tick, x, bottom + 15, "middle"))
    for position, (row, label) in enumerate(zip(rows, labels, strict=True)):
        y = top + pitch * (position + 0.5)
        start, end = sorted((place(1), place(row.median)))
        low, high = place(row.low), place(row.high)
        parts += [
            text_element("text", label, x=left - 16, y=y + 4, text_anchor="end"),
            element("rect", x=start, y=y - 7, width=end - start, height=14, fill=row.colour),
            element(
                "path", d=f"M{low:.1f} {y - 3}v6m0 -3H{high:.1f}m0 -3v6", stroke="currentColor"
            ),
            _label(f"{row.median:.2f}×", max(high, end) + 6, y + 4, "start"),
        ]
    return _chart(bottom + 22, parts)


def _legend(colours: Mapping[str, str], x: float) -> str:
    parts = []
    for name, colour in colours.items():
        parts.append(element("rect", x=x, y=6, width=10, height=10, rx=2, fill=colour))
        parts.append(text_element("text", name, x=x + 15, y=15))
        x += 34 + 7 * len(name)
    return "".join(parts)


def _label(text: str, x: float, y: float, anchor: str) -> str:
    return text_element("text", text, x=x, y=y, text_anchor=anchor, class_="faint")


def _chart(height: float, parts: Sequence[str]) -> str:
    style = f"width:100%;min-width:600px;max-width:{_WIDTH + 100}px"
    drawing = element("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", style=style)
    return element("div", drawing, class_="scroll")


def log_log(curves: Sequence[Curve], title: str, across: str) -> str:
    """Seconds over size, with both axes logarithmic. Each curve is named at its right end."""
    left, right, top, bottom = 62, _WIDTH - 230, _LEGEND + 8, 300
    points = [point for curve in curves for point in curve.points]
    sizes, times = ([math.log10(point[axis]) for point in points] for axis in (0, 1))
    margin = max((max(sizes) - min(sizes)) * 0.03, 0.02)
    first, last = min(sizes) - margin, max(sizes) + margin
    low, high = math.floor(min(times)), math.floor(max(times)) + 1

    def place(size: float, seconds: float) -> tuple[float, float]:
        x = left + (right - left) * (math.log10(size) - first) / (last - first)
        return x, bottom - (bottom - top) * (math.log10(seconds) - low) / (high - low)

    parts = [text_element("text", title, x=left, y=15, class_="b")]
    for power in range(low, high + 1):
        _, y = place(1, 10.0**power)
        parts.append(element("path", d=f"M{left} {y:.1f}H{right}", class_="grid"))
        parts.append(_label(_power_of_ten(power), left - 6, y + 4, "end"))
    taken = -math.inf
    for size in sorted({point[0] for point in points}):
        x, _ = place(size, 1)
        parts.append(element("path", d=f"M{x:.1f} {top}V{bottom}", class_="grid"))
        if x - (half := 3.5 * len(text := f"{size:,}")) > taken:
            parts.append(_label(text, x, bottom + 15, "middle"))
            taken = x + half + 8
    parts.append(_label(across, (left + right) / 2, bottom + 32, "middle"))
    free = -math.inf
    for curve in sorted(curves, key=lambda curve: -curve.points[-1][1]):
        spots = [place(*point) for point in curve.points]
        line = "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in spots)
        style = {"stroke": curve.colour, "stroke_width": 2, "stroke_dasharray": curve.dashes}
        parts.append(element("path", d=line, fill="none", **style))
        for (x, y), (size, seconds) in zip(spots, curve.points, strict=True):
            tip = text_element("title", f"{curve.label} at {size:,}: {duration(seconds)}")
            dot = {"x": x - 3.5, "y": y - 3.5, "width": 7, "height": 7, "rx": 3.5}
            parts += [] if curve.dashes else [element("rect", tip, **dot, fill=curve.colour)]
        y = free = max(spots[-1][1], free + 16)
        parts.append(element("path", d=f"M{right + 8} {y:.1f}h18", **style))
        parts.append(text_element("text", clip(curve.label, 28), x=right + 32, y=y + 4))
    return _chart(max(bottom + 40, free + 12), parts)


def _power_of_ten(power: int) -> str:
    thousands = min(max(power // 3, -4), 0)
    return f"{10.0 ** (power - 3 * thousands):g} {('s', 'ms', 'µs', 'ns', 'ps')[-thousands]}"
