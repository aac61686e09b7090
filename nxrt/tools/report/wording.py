"""Formats numbers, shapes and names for reports and error messages."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np


def visible(text: str) -> str:
    """Escapes unprintable characters, which could control a terminal or reorder text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, width: int) -> str:
    """Cuts a text to `width` from its start, since a node's name is most specific at its end."""
    return text if len(text) <= width else "…" + text[1 - width :]


def node_text(name: str, width: int) -> str:
    """A node's name for a narrow column. A node without one goes by its output."""
    return shorten(re.sub(r"^\w+ node with output ", "→ ", name), width)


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
