"""Draws a report with rich. Nothing from a model is ever read as rich's markup."""

from __future__ import annotations

import codecs
import io
import shutil
import sys
from collections.abc import Callable, Iterable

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
UNICODE = "utf-8"
_IN_ASCII = str.maketrans("×–µ·━╸─", "x-u.#+-") | {ord("→"): "->", ord("…"): "..."}


def stdout_encoding() -> str:
    """Under pythonw there is no stream, and a `StringIO` has no encoding."""
    return codecs.lookup(getattr(sys.stdout, "encoding", None) or UNICODE).name


def legible(content: str, encoding: str) -> str:
    """For a code page: our symbols in ASCII, and an escape for any character that it lacks."""
    if encoding.startswith("utf"):
        return content
    return content.translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)


def draw(title: str, blocks: Iterable[Block], encoding: str) -> Group:
    def spell(content: str) -> str:
        """Before the layout, which must know each cell's width."""
        return legible(visible(content), encoding)

    parts: list[RenderableType] = [text.Text(spell(title), "bold")]
    for block in blocks:
        match block:
            case Heading():
                parts += ["", text.Text(spell(block.text), "bold")]
            case Text():
                parts.append(_cell(block, spell))
            case Facts():
                pairs = (
                    text.Text.assemble((spell(value), "bold"), " ", spell(label))
                    for value, label in block.pairs
                )
                parts.append(text.Text(spell(" · ")).join(pairs))
            case Code():
                parts.append(_unbroken("\n".join(map(spell, block.text.expandtabs().split("\n")))))
            case Verbatim():
                parts.append(_unbroken(f"  {spell(block.text)}"))
            case Table():
                parts.append(_table(block, spell))
    return Group(*parts)


def show(drawing: RenderableType) -> None:
    if sys.stdout.isatty() and stdout_encoding().startswith("utf"):
        Console().print(drawing, crop=False)
    else:
        print(as_text(drawing, stdout_encoding()), flush=True)


def as_text(drawing: RenderableType, encoding: str) -> str:
    file = io.StringIO()
    Console(
        file=file, width=_width(), color_system=None, force_jupyter=False, legacy_windows=False
    ).print(drawing, crop=False)
    return legible("\n".join(line.rstrip() for line in file.getvalue().splitlines()), encoding)


def _unbroken(content: str) -> text.Text:
    return text.Text(content, no_wrap=True, overflow="ignore")


def _width() -> int:
    """A pipe has no edge to wrap at, so it gets wide lines."""
    return shutil.get_terminal_size((_PIPED_WIDTH, 0)).columns


def _table(block: Table, spell: Callable[[str], str]) -> table.Table:
    is_narrow = _width() < _NARROW
    shown = [i for i, title in enumerate(block.columns) if not (is_narrow and title in block.spare)]
    drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title in (block.columns[i] for i in shown):
        if title.startswith(">"):
            drawn.add_column(text.Text(spell(title[1:])), justify="right", no_wrap=True)
        else:
            drawn.add_column(text.Text(spell(title)), overflow="fold")
    for row in block.rows:
        drawn.add_row(*(_cell(row[i], spell) for i in shown))
    return drawn


def _cell(cell: Cell, spell: Callable[[str], str]) -> text.Text:
    if isinstance(cell, Meter):
        halves = round(2 * _BAR_WIDTH * min(max(cell.fraction, 0), 1))
        bar = "━" * (halves // 2) + "╸" * (halves % 2)
        rest = "·" * (_BAR_WIDTH - len(bar))
        return text.Text.assemble(spell(cell.text), " ", (spell(bar), "blue"), (spell(rest), "dim"))
    if isinstance(cell, Text):
        return text.Text(spell(cell.text), _STYLES[cell.tone])
    return text.Text(spell(cell.text if isinstance(cell, Link) else cell))
