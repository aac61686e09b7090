"""Transcendental functions and narrow floats, on scalars and vectors alike, without libm.

docs/math.md lists their error bounds.
"""

from nxrt.kernels.math import (
    exponential,
    gaussian,
    hyperbolic,
    logarithm,
    narrow,
    powers,
    trigonometric,
)
from nxrt.kernels.math.exponential import *  # noqa: F403
from nxrt.kernels.math.gaussian import *  # noqa: F403
from nxrt.kernels.math.hyperbolic import *  # noqa: F403
from nxrt.kernels.math.logarithm import *  # noqa: F403
from nxrt.kernels.math.narrow import *  # noqa: F403
from nxrt.kernels.math.powers import *  # noqa: F403
from nxrt.kernels.math.trigonometric import *  # noqa: F403

__all__ = [
    name
    for family in (exponential, gaussian, hyperbolic, logarithm, narrow, powers, trigonometric)
    for name in family.__all__
]
