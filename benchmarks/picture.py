"""Draws a page of text without a font library."""

import numpy as np

from benchmarks.workload import Array

# Five by seven pixels: one number for each row, whose bits are the columns.
_GLYPHS = {
    "A": (14, 17, 17, 31, 17, 17, 17),
    "C": (14, 17, 16, 16, 16, 17, 14),
    "D": (30, 17, 17, 17, 17, 17, 30),
    "E": (31, 16, 16, 30, 16, 16, 31),
    "H": (17, 17, 17, 31, 17, 17, 17),
    "I": (14, 4, 4, 4, 4, 4, 14),
    "L": (16, 16, 16, 16, 16, 16, 31),
    "N": (17, 25, 25, 21, 19, 19, 17),
    "O": (14, 17, 17, 17, 17, 17, 14),
    "R": (30, 17, 17, 30, 20, 18, 17),
    "S": (15, 16, 16, 14, 1, 1, 30),
    "T": (31, 4, 4, 4, 4, 4, 4),
    " ": (0, 0, 0, 0, 0, 0, 0),
}
_LINES = ("THE OLD STONE ROAD", "LEADS NORTH TO A SILENT COAST", "AND ENDS AT THE SEA")
_MARGIN, _LINE_HEIGHT, _ZOOM = 40, 56, 3


def picture_of_text(height: int, width: int) -> Array:
    """Lines of black capitals (-1) on white (1)."""
    page = np.ones((height, width), np.float32)
    for number, top in enumerate(range(_MARGIN, height - _MARGIN, _LINE_HEIGHT)):
        ink = _ink(_LINES[number % len(_LINES)])[:, : width - _MARGIN]
        page[top : top + ink.shape[0], _MARGIN : _MARGIN + ink.shape[1]][ink] = -1
    return page


def _ink(text: str) -> Array:
    rows = np.array([_GLYPHS[letter] for letter in text]).T
    bits = rows[..., None] >> np.arange(5, -1, -1) & 1  # The sixth column is the gap.
    return bits.reshape(len(rows), -1).repeat(_ZOOM, 0).repeat(_ZOOM, 1).astype(bool)
