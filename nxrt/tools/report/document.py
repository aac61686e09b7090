"""What a report says, apart from how it is drawn. Every string here is plain text."""

from __future__ import annotations

import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from nxrt.epcontext.files import spare

SUFFIXES = ".html", ".json", ".txt"

Tone = Literal["plain", "faint", "good", "bad"]


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Meter:
    """A number with a bar, which is full at a `fraction` of 1."""

    text: str
    fraction: float


Cell = str | Text | Meter


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Facts:
    """The headline figures, as (value, label)."""

    pairs: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    """A title that starts with ">" marks a column of numbers."""
    rows: Sequence[Sequence[Cell]]
    spare: Sequence[str] = ()
    """The columns that a narrow terminal leaves out."""


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Figure:
    """Markup that is escaped already. A terminal leaves it out."""

    markup: str


@dataclass(frozen=True)
class Folded:
    """Detail that a page opens on a click. A terminal leaves it out."""

    summary: str
    blocks: Sequence[Block]
    anchor: str = ""


Block = Text | Heading | Facts | Table | Code | Figure | Folded


class Report(ABC):
    """Prints as text, shows as HTML in a notebook, and saves as either or as JSON."""

    _inputs: Sequence[str] = ()
    """The files that it was made from, which saving must spare."""

    @property
    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _blocks(self, graphical: bool) -> Iterable[Block]:
        """Figures and folded blocks are worth making only if `graphical`."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, as data that `json.dumps` takes."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained `.html` page, `.json` or `.txt`."""
        suffix = Path(path).suffix.lower()
        if suffix not in SUFFIXES:
            raise ValueError(f"cannot save to {os.fspath(path)!r}: use {', '.join(SUFFIXES)}")
        if suffix == ".json":
            content = to_json(self.to_dict())
        else:
            content = self._page() if suffix == ".html" else str(self)
        self._write(path, content + "\n")

    def _write(self, path: str | os.PathLike[str], content: str) -> None:
        spare(self._inputs, path)
        Path(path).write_text(content, encoding="utf-8", errors="backslashreplace")

    def _made_from(self, inputs: Sequence[str]) -> Self:
        object.__setattr__(self, "_inputs", inputs)  # Reports are frozen.
        return self

    def __repr__(self) -> str:
        from nxrt.tools.report import terminal

        return terminal.as_text(self.__rich__())

    def __rich__(self) -> Any:
        from nxrt.tools.report import terminal

        return terminal.draw(self._title, self._blocks(graphical=False))

    def _repr_html_(self) -> str:
        from nxrt.tools.report import markup

        return markup.fragment(self._title, self._blocks(graphical=True))

    def _page(self) -> str:
        from nxrt.tools.report import markup

        return markup.page(self._title, self._repr_html_())


@dataclass(frozen=True, repr=False)
class Plain(Report):
    """A report that is written out already."""

    title: str
    blocks: Sequence[Block]
    data: dict[str, Any]

    @property
    def _title(self) -> str:
        return self.title

    def _blocks(self, graphical: bool) -> Iterable[Block]:
        return self.blocks

    def to_dict(self) -> dict[str, Any]:
        return self.data


def to_json(data: object) -> str:
    """Strict JSON, which has no infinity or NaN: they become the strings "inf" and "nan"."""

    def finite(item: object) -> object:
        if isinstance(item, dict):
            return {key: finite(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return list(map(finite, item))
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(data), indent=1)


def visible(text: str) -> str:
    """Spells out the characters that would steer a terminal or reorder the text around them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, width: int) -> str:
    """Keeps the end, where a node's name is most specific."""
    return text if len(text) <= width else "…" + text[1 - width :]


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def one_line(message: str) -> str:
    """An error's message, without the prefix that ORT gives to all of its own."""
    return " ".join(re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message).split())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def fact(count: int, noun: str, rest: str = "") -> tuple[str, str]:
    number, _, label = counted(count, noun).partition(" ")
    return number, label + rest


def tally(names: Iterable[str], limit: int = 6, by_count: bool = False) -> str:
    """Such as "MatMul, 2 Add", in order of appearance unless `by_count`."""
    counts = Counter(names)
    pairs = counts.most_common() if by_count else counts.items()
    parts = [name if n == 1 else f"{n} {name}" for name, n in pairs]
    return ", ".join(parts[:limit]) + " …" * (len(parts) > limit)


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def byte_size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{figure(count / scale)} {unit}"
    return f"{count} B"


def shape_text(shape: Iterable[object] | None) -> str:
    if shape is None:
        return "[…]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def type_text(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{'string' if value.dtype == object else value.dtype}{shape_text(value.shape)}"
    if isinstance(value, list | dict):
        return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return "an empty optional" if value is None else type(value).__name__
