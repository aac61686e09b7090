"""Derive the polynomials of nxrt.kernels.math by Remez exchange.

python scripts/fit_polynomials.py > nxrt/kernels/math/coefficients.py
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mpmath as mp

mp.mp.dps = 200
Real = Any
GRID_POINTS = 240
PI_WORDS = 20
LINE_LENGTH, ROW_LENGTH = 100, 3


@dataclass(frozen=True)
class Fit:
    """Minimise the largest `weight(v) * |P(v) - function(v)|` for `v` in `interval`."""

    name: str
    meaning: str
    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[Real, Real]
    terms: dict[str, int]
    """How many coefficients to fit for each type."""


def rounded(number: Real, dtype: str) -> float:
    if dtype == "float64":
        return float(number)
    return struct.unpack("f", struct.pack("f", float(number)))[0]


def chebyshev_points(low: Real, high: Real) -> list[Real]:
    angles = (mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS))
    return [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]


def alternating_peaks(errors: Sequence[Real], count: int) -> list[int]:
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(
    points: Sequence[Real], wanted: Sequence[Real], weights: Sequence[Real], count: int
) -> list[Real]:
    """The `count` coefficients, lowest first, with the least weighted error over `points`."""
    reference = [round(i * (len(points) - 1) / count) for i in range(count + 1)]
    for _ in range(40):
        rows = [
            [*(points[i] ** power for power in range(count)), (-1) ** row / abs(weights[i])]
            for row, i in enumerate(reference)
        ]
        solution = list(mp.lu_solve(rows, [wanted[i] for i in reference]))[:count]
        errors = [
            (mp.polyval(solution[::-1], v) - y) * abs(weight)
            for v, y, weight in zip(points, wanted, weights, strict=True)
        ]
        peaks = alternating_peaks(errors, count + 1)
        if peaks == reference or len(peaks) <= count:
            break
        reference = peaks
    return solution


def solve(fit: Fit, dtype: str) -> tuple[list[float], float]:
    """Round the lowest coefficients one by one, letting the higher ones make up for it."""
    points = chebyshev_points(*fit.interval)
    wanted, weights = [fit.function(v) for v in points], [fit.weight(v) for v in points]
    count, fixed = fit.terms[dtype], []
    rest, rest_weights = wanted, weights
    # Across zero the higher powers alone have no alternating best fit to find.
    for _ in range(count - 1 if points[0] > 0 else 0):
        fixed.append(rounded(remez(points, rest, rest_weights, count - len(fixed))[0], dtype))
        rest = [(y - fixed[-1]) / v for v, y in zip(points, rest, strict=True)]
        rest_weights = [weight * v for v, weight in zip(points, rest_weights, strict=True)]
    fixed += [rounded(c, dtype) for c in remez(points, rest, rest_weights, count - len(fixed))]
    error = max(
        abs((mp.polyval(fixed[::-1], v) - y) * weight)
        for v, y, weight in zip(points, wanted, weights, strict=True)
    )
    return fixed, float(error)


def print_tuple(head: str, items: Sequence[str], tail: str = "", note: str = "") -> None:
    """`head(items)tail`: on one line if that fits, and otherwise in rows."""
    indent, note = head.removesuffix(head.lstrip()), note and f"  # {note}"
    if len(line := f"{head}({', '.join(items)}){tail}{note}") <= LINE_LENGTH:
        print(line)
        return
    print(f"{head}({note}")
    for start in range(0, len(items), ROW_LENGTH):
        row = items[start : start + ROW_LENGTH]
        print(f"{indent}    *({', '.join(row)})," if len(row) > 1 else f"{indent}    {row[0]},")
    print(f"{indent}){tail}")


def print_erf_ratio(limit: float = 3.7, top: int = 6, bottom: int = 5) -> None:
    """Remez for a ratio, linearised by taking the last round's denominator as the weight."""
    points = [x * x for x in chebyshev_points(0, limit)]
    wanted = [mp.erf(mp.sqrt(z)) / mp.sqrt(z) for z in points]
    count, q = top + bottom, [1]
    reference = [round(GRID_POINTS * (0.05 + 0.94 * i / count)) for i in range(count + 1)]
    for _ in range(40):
        rows = [
            [
                *(points[i] ** power for power in range(top)),
                *(-wanted[i] * points[i] ** (power + 1) for power in range(bottom)),
                (-1) ** row * wanted[i] * mp.polyval(q[::-1], points[i]),
            ]
            for row, i in enumerate(reference)
        ]
        solution = list(mp.lu_solve(rows, [wanted[i] for i in reference]))
        p, q = solution[:top], [1, *solution[top:count]]
        errors = [
            mp.polyval(p[::-1], z) / mp.polyval(q[::-1], z) / y - 1
            for z, y in zip(points, wanted, strict=True)
        ]
        reference = alternating_peaks(errors, count + 1)
    print(f"\n# erf(x) = x P(x^2) / Q(x^2) in float32; error {float(max(map(abs, errors))):.1e}")
    for name, coefficients in (("ERF_NUMERATOR", p), ("ERF_DENOMINATOR", q)):
        print_tuple(f"{name} = ", [repr(rounded(c, "float32")) for c in coefficients])


def odd_series(
    name: str, function: Callable[[Real], Real], limit: Real, terms: dict[str, int]
) -> Fit:
    return Fit(
        name,
        f"{name.lower()}(x) = x + x^3 P(x^2)",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (0, limit**2),
        terms,
    )


def both(single: int, double: int) -> dict[str, int]:
    return {"float32": single, "float64": double}


def log_series(z: Real) -> Real:
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def scaled_erfc(t: Real) -> Real:
    a = 3 * (1 + t) / (1 - t)
    return mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a)


# Each reduced range has a margin for the rounding of the reduction itself.
EXP_LIMIT = mp.ln2 / 2 * 1.001
LOG_LIMIT = (3 - 2 * mp.sqrt(2)) * 1.001
TRIG_LIMIT = mp.pi / 4 * 1.01

FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r P(r)",
        lambda r: mp.expm1(r) / r,
        lambda r: mp.hypot(r, 0.02) / mp.exp(r),
        (-EXP_LIMIT, EXP_LIMIT),
        both(5, 11),
    ),
    Fit(
        "EXPM1",
        "exp(r) = 1 + r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: mp.hypot(r, 0.02),
        (-EXP_LIMIT, EXP_LIMIT),
        both(5, 11),
    ),
    Fit(
        "COTH",
        "h coth(h) = 1 + h^2 P(h^2)",
        lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        (0, (EXP_LIMIT / 2) ** 2),
        both(2, 5),
    ),
    Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)",
        log_series,
        lambda z: z / 2,
        (0, LOG_LIMIT**2),
        both(3, 7),
    ),
    Fit(
        "LOG_EXTENDED",
        "log((1 + s) / (1 - s)) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        lambda z: (log_series(z) - mp.mpf(2) / 3) / z,
        lambda z: z * z / 2,
        (0, LOG_LIMIT**2),
        {"float64": 8},
    ),
    Fit(
        "POWER_LOG2",
        "log2((1 + s) / (1 - s)) = s P(s^2), closely enough for a float32 power",
        lambda z: (2 + z * log_series(z)) / mp.ln2,
        lambda z: mp.ln2 / 2,
        (0, LOG_LIMIT**2),
        {"float64": 5},
    ),
    Fit(
        "POWER_EXP2",
        "2^r = P(r), closely enough for a float32 power",
        lambda r: 2**r,
        lambda r: 2**-r,
        (-0.5, 0.5),
        {"float64": 7},
    ),
    Fit(
        "NORMAL_TAIL_ROOT",
        "erfc(a / sqrt(2)) = (1 + a P(a))^-8",
        lambda a: (1 / mp.root(2 * mp.ncdf(-a), 8) - 1) / a,
        lambda a: 4 * a * (2 * mp.ncdf(-a)) ** 1.125 * max(a, 1),
        (0, 5.5),
        {"float32": 8},
    ),
    Fit(
        "ERF",
        "erf(x) = x + x P(x^2)",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        (0, 1),
        {"float64": 12},
    ),
    Fit(
        "ERFC",
        "erfc(a) = exp(-a^2) P(t) / (1 + 2 a), where t = (a - 3) / (a + 3)",
        scaled_erfc,
        lambda t: 1 / scaled_erfc(t),
        (-1, mp.mpf(25) / 31),
        {"float64": 23},
    ),
    odd_series("SIN", mp.sin, TRIG_LIMIT, both(3, 6)),
    Fit(
        "COS",
        "cos(x) = 1 + x^2 P(x^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0, TRIG_LIMIT**2),
        both(4, 7),
    ),
    odd_series("ASIN", mp.asin, 0.5, both(5, 12)),
    odd_series("ATAN", mp.atan, 1, both(8, 20)),
    odd_series("SINH", mp.sinh, 1, both(4, 7)),
]


def print_parts(name: str, meaning: str, number: Real, widths: dict[str, list[int]]) -> None:
    """Write `number` as a sum of floats with so many significant bits each."""
    print(f"\n# {meaning}\n{name} = {{")
    for dtype, bit_counts in widths.items():
        rest, parts = number, []
        for bits in bit_counts:
            part = mp.fadd(rest, 0, prec=bits)
            rest -= part
            parts.append(repr(float(part)))
        print_tuple(f"    DType.{dtype}: ", parts, ",")
    print("}")


def main() -> None:
    print('"""Written by scripts/fit_polynomials.py. Coefficients start at the constant term."""')
    print("\nfrom nxrt.dtypes import DType")
    for fit in FITS:
        print(f"\n# {fit.meaning}\n{fit.name} = {{")
        for dtype in fit.terms:
            coefficients, error = solve(fit, dtype)
            numbers = [repr(c) for c in coefficients]
            print_tuple(f"    DType.{dtype}: ", numbers, ",", f"error {error:.1e}")
        print("}")
    print_erf_ratio()
    short = "with exact products of all but the last part and a reduction's whole number"
    print_parts("LN2_PARTS", f"ln 2, {short}", mp.ln2, {"float32": [15, 24], "float64": [32, 53]})
    print_parts("HALF_PI_PARTS", "pi/2", mp.pi / 2, {"float32": [24] * 3, "float64": [53] * 3})
    print_parts("HALF_PI_SHORT_PARTS", f"pi/2, {short}", mp.pi / 2, {"float64": [30, 30, 30, 53]})
    with mp.workprec(64 * PI_WORDS + 64):
        print("\n# 2/pi in base 2^64, starting with the whole part")
        words = (int(mp.ldexp(2 / mp.pi, 64 * word)) % 2**64 for word in range(PI_WORDS))
        print_tuple("TWO_OVER_PI_WORDS = ", [f"0x{word:016X}" for word in words])


if __name__ == "__main__":
    main()
