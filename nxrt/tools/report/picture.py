"""Draws a partitioned graph as SVG. A large one becomes an overview whose boxes unfold."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from nxrt.tools.report.document import Block, Figure, Folded, Heading, Text, new_anchor
from nxrt.tools.report.folding import MAX_GROUPS, Placed, edges, fold, in_running_order
from nxrt.tools.report.layout import Spot, arrange
from nxrt.tools.report.markup import GREY, colour, element, framed_svg, strip, text_element
from nxrt.tools.report.wording import clip, counted, shorten, tally

_UNFOLDED_AT_TOP, _UNFOLDED_INSIDE = 40, 140
_CHARACTER = 6.9
"""A generous width, since the font is the reader's."""
_HEIGHT, _NODE_PITCH, _GROUP_PITCH = 22, 36, 30
_GROUP_WIDTH, _ARCS_WIDTH = 830, 110

Group = Sequence[Placed]


def draw(placed: Sequence[Placed]) -> Iterator[Block]:
    order = in_running_order(placed)
    yield Figure(strip([(len(x), _colour(x), _heading(x), _owners(x)) for x in _runs(order)]))
    yield Heading("Graph")
    hints = ["A colour is a partition."]
    if any(each.partition is None for each in order):
        hints.append("Grey, dashed boxes are left to ORT.")
    is_small = len(order) <= _UNFOLDED_AT_TOP
    hints.append("Point at a node for its name." if is_small else "Click a box to unfold it.")
    yield Text(" ".join(hints), "faint")
    yield from _unfolded(order, _UNFOLDED_AT_TOP)


def _unfolded(order: Group, most: int) -> Iterator[Block]:
    if len(order) <= most:
        yield Figure(_nodes_figure(order))
        return
    groups = fold(order)
    anchors = [new_anchor() for _ in groups]
    yield Figure(_groups_figure(groups, anchors))
    parts = [
        Folded(_heading(group), list(_unfolded(group, _UNFOLDED_INSIDE)), anchor)
        for group, anchor in zip(groups, anchors, strict=True)
    ]
    yield Folded("The nodes in each box", parts)


def _nodes_figure(order: Group) -> str:
    labels = [clip(each.node.op_type, 24) for each in order]
    spots = arrange([len(x) * _CHARACTER + 18 for x in labels], edges([[x] for x in order]))
    boxes = []
    for each, label, spot in zip(order, labels, spots, strict=False):
        top = spot.row * _NODE_PITCH
        tip = f"{each.node.name or each.node.label} ({each.reason or _owner(each.partition)})"
        name = text_element("text", label, x=spot.x, y=top + 15, text_anchor="middle")
        frame = _frame(spot.x - spot.width / 2, top, spot.width, [each])
        boxes.append(element("g", text_element("title", tip), frame, name))
    lines = element("path", d="".join(x for spot in spots for x in _lines(spot)), class_="edge")
    right = max(spot.x + spot.width / 2 for spot in spots)
    bottom = max(spot.row for spot in spots) * _NODE_PITCH + _HEIGHT
    return framed_svg(right, bottom, lines, *boxes, scrolls=True)


def _lines(spot: Spot) -> Iterator[str]:
    top = spot.row * _NODE_PITCH
    bottom, half, following = top + _HEIGHT, top + (_HEIGHT + _NODE_PITCH) // 2, top + _NODE_PITCH
    if not spot.width:
        yield f"M{spot.x:.0f} {top}V{bottom}"
    for lower in spot.below:
        start, end = _port(spot, lower), _port(lower, spot)
        yield f"M{start} {bottom}C{start} {half} {end} {half} {end} {following}"


def _port(spot: Spot, other: Spot) -> int:
    """Where an edge meets a box: on the side of its other end."""
    reach = max(spot.width / 2 - 12, 0)
    return round(spot.x + min(max((other.x - spot.x) / 2, -reach), reach))


def _groups_figure(groups: Sequence[Group], anchors: Sequence[str]) -> str:
    """One group a row. An edge that skips rows is an arc on the right."""
    path = []
    for source, reader in edges(groups):
        start, end = source * _GROUP_PITCH, reader * _GROUP_PITCH
        if reader == source + 1:
            path.append(f"M{_GROUP_WIDTH // 2} {start + _HEIGHT}V{end}")
        else:
            far = _GROUP_WIDTH + round(1.3 * _ARCS_WIDTH * ((reader - source) / MAX_GROUPS) ** 0.7)
            start, end = start + _HEIGHT - 7, end + 7
            path.append(f"M{_GROUP_WIDTH} {start}C{far} {start} {far} {end} {_GROUP_WIDTH} {end}")
    rows = (
        element("a", *_row(group, row * _GROUP_PITCH), href=f"#{anchor}")
        for row, (group, anchor) in enumerate(zip(groups, anchors, strict=True))
    )
    height = (len(groups) - 1) * _GROUP_PITCH + _HEIGHT
    lines = element("path", d="".join(path), class_="edge")
    return framed_svg(_GROUP_WIDTH + _ARCS_WIDTH, height, lines, *rows, scrolls=False)


def _row(group: Group, top: int) -> Iterator[str]:
    ops, y = tally((each.node.op_type for each in group), limit=12, by_count=True), top + 15
    yield text_element("title", f"{_heading(group)}: {ops}")
    yield _frame(0, top, _GROUP_WIDTH, group)
    yield text_element("text", _owners(group), x=10, y=y, class_="b")
    yield text_element("text", counted(len(group), "node"), x=225, y=y, text_anchor="end")
    yield text_element("text", clip(ops, 50), x=245, y=y)
    module = shorten(_module(group), 34)
    yield text_element("text", module, x=_GROUP_WIDTH - 10, y=y, text_anchor="end", class_="faint")
    if len(runs := _runs(group)) > 1:
        x = 3.0
        for run in runs:
            width = (_GROUP_WIDTH - 6) * len(run) / len(group)
            yield element("rect", x=x, y=y + 4, width=width, height=3, fill=_colour(run))
            x += width


def _frame(left: float, top: int, width: float, group: Group) -> str:
    owners = {each.partition for each in group}
    paint = _colour(group) if len(owners) == 1 else GREY
    kind = "ort" if owners == {None} else "ours" if len(owners) == 1 else "mixed"
    place = {"x": left, "y": top, "width": width, "height": _HEIGHT}
    return element("rect", **place, rx=5, fill=paint, stroke=paint, class_=kind)


def _runs(order: Group) -> list[Group]:
    return [list(run) for _, run in itertools.groupby(order, lambda each: each.partition)]


def _heading(group: Group) -> str:
    parts = _owners(group), counted(len(group), "node"), shorten(_module(group), 60)
    return " · ".join(filter(None, parts))


def _owners(group: Group) -> str:
    ours = {each.partition for each in group} - {None}
    names = [f"{len(ours)} partitions"] if len(ours) > 1 else list(map(_owner, ours))
    return " + ".join(names + ["ORT"] * any(each.partition is None for each in group))


def _module(group: Group) -> str:
    """The deepest path that most of the nodes' names start with."""
    paths: Counter[str] = Counter()
    for each in group:
        steps = each.node.name.split("/")[:-1]
        paths.update("/".join(steps[: depth + 1]) for depth in range(min(len(steps), 8)))
    return max((x for x, count in paths.items() if count > 0.75 * len(group)), key=len, default="")


def _owner(partition: int | None) -> str:
    return "ORT" if partition is None else f"Partition {partition}"


def _colour(run: Group) -> str:
    return GREY if run[0].partition is None else colour(run[0].partition)
