"""Draws a partitioned graph as SVG. A large one becomes an overview whose boxes unfold."""

from __future__ import annotations

import itertools
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence

from nxrt.tools.document import Block, Figure, Folded, Heading, Text, clip, counted, shorten, tally
from nxrt.tools.folding import Placed, edges, fold, in_running_order
from nxrt.tools.layout import Spot, arrange
from nxrt.tools.markup import GREY, colour, element, scrolling_svg, strip, text_element

_UNFOLDED_AT_TOP, _UNFOLDED_INSIDE = 40, 140
_CHARACTER = 6.9
"""A generous width, since the font is the reader's."""
_NODE_HEIGHT, _GROUP_HEIGHT, _ROW_GAP, _GROUP_WIDTH, _MARGIN = 22, 40, 16, 400, 4

Group = Sequence[Placed]


def draw(placed: Sequence[Placed]) -> Iterator[Block]:
    order = in_running_order(placed)
    runs = [(owner, list(run)) for owner, run in itertools.groupby(order, lambda x: x.partition)]
    yield Figure(
        strip([(len(run), _colour(owner), _heading(run), _owner(owner)) for owner, run in runs])
    )
    yield Heading("Graph")
    is_small = len(order) <= _UNFOLDED_AT_TOP
    hint = "Point at a node for its name." if is_small else "Click a box to unfold it."
    yield Text(f"A colour is a partition. Grey, dashed boxes are left to ORT. {hint}", "faint")
    yield from _unfolded(order, _UNFOLDED_AT_TOP)


def _unfolded(order: Group, most: int) -> Iterator[Block]:
    if len(order) <= most:
        yield Figure(_nodes_figure(order))
        return
    groups = fold(order)
    # A notebook holds many reports in one document.
    anchors = [f"nxrt-{uuid.uuid4().hex[:12]}" for _ in groups]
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
        top = _top(spot, _NODE_HEIGHT)
        tip = f"{each.node.name or each.node.label} ({each.reason or _owner(each.partition)})"
        name = text_element("text", label, x=spot.x, y=top + 15, text_anchor="middle")
        frame = _frame(spot, _NODE_HEIGHT, {each.partition})
        boxes.append(element("g", text_element("title", tip), frame, name))
    return _figure(spots, boxes, _NODE_HEIGHT)


def _groups_figure(groups: Sequence[Group], anchors: Sequence[str]) -> str:
    spots = arrange([_GROUP_WIDTH] * len(groups), edges(groups))
    boxes, characters = [], int((_GROUP_WIDTH - 20) / _CHARACTER)
    for group, anchor, spot in zip(groups, anchors, spots, strict=False):
        left, top = spot.x - spot.width / 2 + 10, _top(spot, _GROUP_HEIGHT)
        ops = tally((each.node.op_type for each in group), limit=12, by_count=True)
        owners = {each.partition for each in group}
        parts = [
            text_element("title", f"{_heading(group)}: {ops}"),
            _frame(spot, _GROUP_HEIGHT, owners),
            text_element("text", clip(_heading(group), characters), x=left, y=top + 16, class_="b"),
            text_element("text", clip(ops, characters + 6), x=left, y=top + 31, class_="faint"),
            *(_stripes(group, spot) if len(owners) > 1 else ()),
        ]
        boxes.append(element("a", *parts, href=f"#{anchor}"))
    return _figure(spots, boxes, _GROUP_HEIGHT)


def _stripes(group: Group, spot: Spot) -> Iterator[str]:
    x, y = spot.x - spot.width / 2 + 3, _top(spot, _GROUP_HEIGHT) + _GROUP_HEIGHT - 4
    for owner, run in itertools.groupby(each.partition for each in group):
        width = (spot.width - 6) * len(list(run)) / len(group)
        yield element("rect", x=x, y=y, width=width, height=4, fill=_colour(owner))
        x += width


def _frame(spot: Spot, height: int, owners: set[int | None]) -> str:
    paint = _colour(next(iter(owners))) if len(owners) == 1 else GREY
    return element(
        "rect",
        x=spot.x - spot.width / 2,
        y=_top(spot, height),
        width=spot.width,
        height=height,
        rx=5,
        fill=paint,
        stroke=paint,
        class_="ort" if owners == {None} else "ours" if len(owners) == 1 else "mixed",
    )


def _figure(spots: Sequence[Spot], boxes: Sequence[str], height: int) -> str:
    path = []
    for spot in spots:
        bottom = _top(spot, height) + height
        if not spot.width:
            path.append(f"M{spot.x:.0f} {bottom - height}v{height}")
        for lower in spot.below:
            start, end = _port(spot, lower), _port(lower, spot)
            half = bottom + _ROW_GAP // 2
            path.append(f"M{start} {bottom}C{start} {half} {end} {half} {end} {bottom + _ROW_GAP}")
    right = max(spot.x + spot.width / 2 for spot in spots)
    bottom = max(_top(spot, height) for spot in spots) + height
    lines = element("path", d="".join(path), class_="edge")
    return scrolling_svg(right, bottom, _MARGIN, lines, *boxes)


def _port(spot: Spot, other: Spot) -> int:
    """Where an edge meets a box: on the side of its other end."""
    reach = max(spot.width / 2 - 12, 0)
    return round(spot.x + min(max(other.x - spot.x, -reach), reach))


def _top(spot: Spot, height: int) -> int:
    return spot.row * (height + _ROW_GAP)


def _heading(group: Group) -> str:
    ours = sorted({each.partition for each in group if each.partition is not None})
    left = sum(each.partition is None for each in group)
    owners = [f"{len(ours)} partitions"] if len(ours) > 1 else list(map(_owner, ours))
    owners += ["ORT"] * bool(left)
    parts = " + ".join(owners), counted(len(group), "node"), shorten(_module(group), 26)
    return " · ".join(filter(None, parts))


def _module(group: Group) -> str:
    """The deepest path that most of the nodes' names start with."""
    paths: Counter[str] = Counter()
    for each in group:
        steps = each.node.name.split("/")[:-1]
        paths.update("/".join(steps[: depth + 1]) for depth in range(min(len(steps), 8)))
    return max((x for x, count in paths.items() if 2 * count > len(group)), key=len, default="")


def _owner(partition: int | None) -> str:
    return "ORT" if partition is None else f"Partition {partition}"


def _colour(partition: int | None) -> str:
    return GREY if partition is None else colour(partition)
