"""Draws a report with rich. Nothing from a model is ever read as rich's markup."""

from __future__ import annotations

import io
import shutil
import sys
from collections.abc import Iterable

from rich import box, table, text
from rich.console import Console, Group, RenderableType

from nxrt.tools.report.document import (
    Block,
    Cell,
    Code,
    Facts,
    Heading,
    Link,
    Meter,
    Table,
    Text,
    Verbatim,
)
from nxrt.tools.report.wording import visible

_STYLES = {"plain": "", "strong": "bold", "faint": "dim", "good": "green", "bad": "bold red"}
_BAR_WIDTH = 6
_NARROW, _PIPED_WIDTH = 120, 140


def draw(title: str, blocks: Iterable[Block]) -> Group:
    parts: list[RenderableType] = [text.Text(visible(title), "bold")]
    for block in blocks:
        match block:
            case Heading():
                parts += ["", text.Text(visible(block.text), "bold")]
            case Text():
                parts.append(_cell(block))
            case Facts():
                pairs = (
                    text.Text.assemble((visible(value), "bold"), " ", visible(label))
                    for value, label in block.pairs
                )
                parts.append(text.Text(" · ").join(pairs))
            case Code():
                parts.append(
                    _unbroken("\n".join(map(visible, block.text.expandtabs().split("\n"))))
                )
            case Verbatim():
                parts.append(_unbroken(f"  {visible(block.text)}"))
            case Table():
                parts.append(_table(block))
    return Group(*parts)


def show(drawing: RenderableType) -> None:
    if sys.stdout.isatty():
        Console().print(drawing, crop=False)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(as_text(drawing).encode(encoding, "replace").decode(encoding), flush=True)


def as_text(drawing: RenderableType) -> str:
    file = io.StringIO()
    Console(file=file, width=_width(), color_system=None, force_jupyter=False).print(
        drawing, crop=False
    )
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def _unbroken(content: str) -> text.Text:
    return text.Text(content, no_wrap=True, overflow="ignore")


def _width() -> int:
    """A pipe has no edge to wrap at, so it gets wide lines."""
    return shutil.get_terminal_size((_PIPED_WIDTH, 0)).columns


def _table(block: Table) -> table.Table:
    is_narrow = _width() < _NARROW
    shown = [i for i, title in enumerate(block.columns) if not (is_narrow and title in block.spare)]
    drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title in (block.columns[i] for i in shown):
        if title.startswith(">"):
            drawn.add_column(text.Text(visible(title[1:])), justify="right", no_wrap=True)
        else:
            drawn.add_column(text.Text(visible(title)), overflow="fold")
    for row in block.rows:
        drawn.add_row(*(_cell(row[i]) for i in shown))
    return drawn


def _cell(cell: Cell) -> text.Text:
    if isinstance(cell, Meter):
        halves = round(2 * _BAR_WIDTH * min(max(cell.fraction, 0), 1))
        bar = "━" * (halves // 2) + "╸" * (halves % 2)
        rest = "·" * (_BAR_WIDTH - len(bar))
        return text.Text.assemble(visible(cell.text), " ", (bar, "blue"), (rest, "dim"))
    if isinstance(cell, Text):
        return text.Text(visible(cell.text), _STYLES[cell.tone])
    return text.Text(visible(cell.text if isinstance(cell, Link) else cell))
