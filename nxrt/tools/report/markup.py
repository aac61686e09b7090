"""Draws a report as HTML, with no script and nothing to fetch.

All text passes through `text_element` or an attribute of `element`, which escape it. Colours are
translucent and text takes the colour around it, so one style suits light and dark themes.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from nxrt.tools.report.document import (
    Block,
    Cell,
    Code,
    Facts,
    Figure,
    Folded,
    Heading,
    Link,
    Meter,
    Table,
    Text,
    Verbatim,
)
from nxrt.tools.report.wording import visible

GREY = "#8a8f98"
_COLOURS = (
    "#3b82f6",
    "#f08c1a",
    "#17a673",
    "#b061e0",
    "#e5527e",
    "#14a8c2",
    "#bda800",
    "#7c6cf0",
    "#6aa832",
)

_STYLE = """
.nxrt{font:13px/1.45 system-ui,sans-serif;max-width:1000px;text-align:left}
.nxrt .title{font-size:17px;font-weight:600;margin:4px 0 8px;overflow-wrap:anywhere}
.nxrt .heading{font-size:14px;font-weight:600;margin:18px 0 4px}
.nxrt .line{margin:4px 0;overflow-wrap:anywhere}
.nxrt .verbatim{margin:0 0 6px 14px;white-space:pre-wrap}
.nxrt a.link{color:inherit;text-decoration:underline #3b82f6;text-underline-offset:3px}
.nxrt .code{max-height:480px}
.nxrt .strong{font-weight:600;margin:8px 0 2px}
.nxrt .faint{opacity:.7}
.nxrt .good,.nxrt .bad{padding:4px 8px;border-left:3px solid #17a673;background:#17a67322}
.nxrt .bad{border-color:#e5484d;background:#e5484d22}
.nxrt .facts{display:flex;flex-wrap:wrap;gap:8px;margin:8px 0}
.nxrt .facts>div{padding:6px 14px;border-radius:6px;background:#8a8f981f}
.nxrt .facts b{display:block;font-size:18px}
.nxrt .scroll{overflow:auto;margin:6px 0}
.nxrt .graph{border:1px solid #8a8f9844;border-radius:6px;padding:8px}
.nxrt .graph svg{display:block;margin:auto}
.nxrt .scroll table{border-collapse:collapse;width:100%;margin:0;font-size:inherit;color:inherit;
 table-layout:auto}
.nxrt .scroll table tr{background:none}
.nxrt .scroll table :is(td,th){padding:4px 14px 4px 0;text-align:left;vertical-align:top;
 border-bottom:1px solid #8a8f9833;overflow-wrap:break-word;max-width:420px}
.nxrt .scroll table .number{text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums}
.nxrt td>span,.nxrt td>a{white-space:nowrap}
.nxrt .meter{display:inline-block;width:48px;height:7px;margin-left:6px;border-radius:2px;
 background:#8a8f9833;overflow:hidden}
.nxrt .meter span{display:block;height:100%;background:#3b82f6}
.nxrt .strip{display:flex;height:22px;margin:10px 0;border-radius:4px;overflow:hidden}
.nxrt .strip div{overflow:hidden;white-space:nowrap;text-align:center;font-size:11px;
 line-height:22px;flex-basis:0;min-width:1.5px}
.nxrt summary{display:list-item;cursor:pointer;padding:2px 0;overflow-wrap:anywhere}
.nxrt details>div{margin-left:14px;scroll-margin-top:60px}
.nxrt pre{font:12px/1.4 ui-monospace,monospace;margin:0;padding:8px;background:#8a8f981a;
 color:inherit;white-space:pre;width:max-content;min-width:100%;box-sizing:border-box}
.nxrt svg text{fill:currentColor;font-size:12px}
.nxrt svg .b{font-weight:600}
.nxrt svg .faint{font-size:11px}
.nxrt svg a{color:inherit;text-decoration:none}
.nxrt svg a:hover rect{stroke-width:2}
.nxrt .edge,.nxrt .grid{fill:none;stroke:currentColor;stroke-opacity:.4}
.nxrt .grid{stroke-opacity:.14}
.nxrt .ours{fill-opacity:.24}
.nxrt .mixed{fill-opacity:.08}
.nxrt .ort{fill-opacity:.14;stroke-dasharray:4 3}
"""


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def element(tag: str, *children: str, **attributes: object) -> str:
    """`children` are markup. An attribute's underscores become hyphens."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for name, value in attributes.items()
        if value != ""
    )
    return f"<{tag}{written}>{''.join(children)}</{tag}>"


def text_element(tag: str, text: str, **attributes: object) -> str:
    return element(tag, _escape(text), **attributes)


def framed_svg(width: float, height: float, *children: str, scrolls: bool) -> str:
    """A drawing that does not scroll shrinks to fit a narrow page."""
    width, height = round(width) + 4, round(height) + 4
    fit = "max-width:none" if scrolls else "max-width:100%;min-width:640px;height:auto"
    size = {"width": width, "height": height, "viewBox": f"-2 -2 {width} {height}"}
    drawing = element("svg", *children, **size, style=fit)
    return element("div", drawing, class_="scroll graph", style="max-height:640px" * scrolls)


def strip(parts: Sequence[tuple[float, str, str, str]]) -> str:
    """A bar of parts side by side, each with a size, a colour, a tooltip and a label."""
    total = sum(size for size, *_ in parts) or 1
    drawn = (
        text_element(
            "div",
            label if size / total > 0.008 * (len(label) + 2) else "",
            title=tip,
            style=f"flex-grow:{1000 * size / total:.2f};background:{paint}88",
        )
        for size, paint, tip, label in parts
    )
    return element("div", *drawn, class_="strip")


def fragment(title: str, blocks: Iterable[Block]) -> str:
    top = element("style", _STYLE), text_element("div", title, class_="title")
    # The other two classes keep a notebook from reading dollar signs as mathematics.
    return element("div", *top, *map(_block, blocks), class_="nxrt tex2jax_ignore mathjax_ignore")


def page(title: str, content: str) -> str:
    head = element(
        "head",
        '<meta charset="utf-8"><meta name="color-scheme" content="light dark">',
        '<meta name="viewport" content="width=device-width">',
        text_element("title", title),
    )
    body = element("body", content, style="max-width:1000px;margin:20px auto;padding:0 16px")
    return "<!doctype html>" + element("html", head, body, lang="en")


def _escape(text: str) -> str:
    return html.escape(visible(text))


def _attribute(value: object) -> str:
    return f"{value:.1f}".removesuffix(".0") if isinstance(value, float) else _escape(str(value))


def _block(block: Block) -> str:
    match block:
        case Heading():
            return text_element("div", block.text, class_="heading")
        case Text():
            return text_element("div", block.text, class_=f"line {block.tone}")
        case Facts():
            facts = (element("div", text_element("b", x), _escape(y)) for x, y in block.pairs)
            return element("div", *facts, class_="facts")
        case Table():
            return element("div", _table(block), class_="scroll")
        case Code():
            lines = "\n".join(map(_escape, block.text.expandtabs().split("\n")))
            return element("div", element("pre", lines), class_="scroll code")
        case Figure():
            return block.markup
        case Folded():
            # A link to the inside of a closed `details` opens it.
            inside = element("div", *map(_block, block.blocks), id=block.anchor)
            return element(
                "details",
                text_element("summary", block.summary),
                inside,
                open="open" * block.is_open,
            )
        case Link():
            return element("div", _cell(block), class_="line")
        case Verbatim():
            return text_element("div", block.text, class_="line verbatim")


def _table(table: Table) -> str:
    kinds = ["number" if title.startswith(">") else "" for title in table.columns]
    head = (
        text_element("th", title.removeprefix(">"), class_=kind)
        for title, kind in zip(table.columns, kinds, strict=True)
    )
    rows = (
        element("tr", *(element("td", _cell(x), class_=y) for x, y in zip(row, kinds, strict=True)))
        for row in table.rows
    )
    return element("table", element("thead", element("tr", *head)), element("tbody", *rows))


def _cell(cell: Cell) -> str:
    if isinstance(cell, Meter):
        bar = element("span", style=f"width:{min(max(cell.fraction, 0), 1):.0%}")
        return _escape(cell.text) + element("span", bar, class_="meter")
    if isinstance(cell, Link):
        return text_element("a", cell.text, href=f"#{cell.anchor}", class_="link")
    if isinstance(cell, Text):
        return text_element("span", cell.text, class_=cell.tone)
    return _escape(cell)
