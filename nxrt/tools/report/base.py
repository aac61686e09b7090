"""`Report`, the base class of what each tool returns."""

from __future__ import annotations

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nxrt.epcontext.files import spare
from nxrt.system.paths import long_path
from nxrt.tools.report import markup, terminal
from nxrt.tools.report.document import Block

SUFFIXES = ".html", ".json", ".txt"


class Report(ABC):
    """Prints as text, shows as HTML in a notebook, and saves as either or as JSON."""

    _inputs: Sequence[str] = ()
    """The files that it was made from, which `save` refuses to overwrite."""

    @property
    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _blocks(self, graphical: bool) -> Iterable[Block]:
        """The report's content. Without `graphical`, figures and folded blocks may be left out."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, as data that `json.dumps` takes."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained `.html` page, `.json` or `.txt`."""
        suffix = Path(path).suffix.lower()
        if suffix not in SUFFIXES:
            raise ValueError(f"cannot save to {os.fspath(path)!r}: use {', '.join(SUFFIXES)}")
        if suffix == ".html":
            content = markup.page(self._title, self._repr_html_())
        elif suffix == ".json":
            content = to_json(self.to_dict())
        else:
            content = self._as_text(terminal.UNICODE)
        self._write(path, content + "\n")

    def _write(self, path: str | os.PathLike[str], content: str) -> None:
        spare(self._inputs, path)
        Path(long_path(path)).write_bytes(content.encode(errors="backslashreplace"))

    def _made_from(self, inputs: Sequence[str]) -> Self:
        object.__setattr__(self, "_inputs", inputs)  # Reports are frozen.
        return self

    def __repr__(self) -> str:
        return self._as_text(terminal.stdout_encoding())

    def _as_text(self, encoding: str) -> str:
        return terminal.as_text(self._drawn(encoding), encoding)

    def __rich__(self) -> Any:
        return self._drawn(terminal.stdout_encoding())

    def _drawn(self, encoding: str) -> Any:
        return terminal.draw(self._title, self._blocks(graphical=False), encoding)

    def _repr_html_(self) -> str:
        return markup.fragment(self._title, self._blocks(graphical=True))


@dataclass(frozen=True, repr=False)
class Plain(Report):
    """A report whose title, blocks and data are simply given."""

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
