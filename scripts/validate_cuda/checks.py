"""The checks, in the order in which they run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    about: str
    function: str
    """`module:name`. It is called in a child, with a `Job` and the arguments."""
    arguments: tuple[str | int, ...]
    seconds: float
    """Its share of the default budget."""
    is_parallel: bool = False
    """It times nothing, so it runs beside its neighbours that are parallel too."""
    needs_gpu: bool = True


_MODELS = "chain", "transformer", "cnn"
_VALUES_SECONDS = 140


def _check(name, about, function, *arguments, **fields) -> Check:
    return Check(name, about, f"{__package__}.{function}", arguments, **fields)


SMOKE = _check(
    "smoke", "the packages, the GPU, and one kernel against ORT", "values:smoke", seconds=30
)
# The parallel checks also fill nxrt's and PyTorch's caches of kernels for the timed ones.
CHECKS = [
    SMOKE,
    *(
        _check(f"{kind}-{x}", about.format(x), job, x, seconds=_VALUES_SECONDS, is_parallel=True)
        for kind, about, job in (
            ("values", "the {} on the GPU against ORT", "values:of_nxrt"),
            ("pytorch", "the {} in PyTorch, eager and compiled, against ORT", "values:of_pytorch"),
        )
        for x in _MODELS
    ),
    _check(
        "tests", "tests/cuda/on_device", "suite:plain", seconds=_VALUES_SECONDS, is_parallel=True
    ),
    _check("speed-chain", "the chain against a copy", "speed:against_copy", seconds=20),
    *(
        _check(
            f"speed-{x}",
            f"the {x}'s profile, and its time against PyTorch, eager and compiled",
            "speed:against_pytorch",
            x,
            seconds=60,
        )
        for x in _MODELS[1:]
    ),
    *(
        _check(
            f"threads-{count}",
            f"the CPU provider against ORT on {count} thread{'s' * (count > 1)}",
            "threads:against_ort",
            count,
            seconds=seconds,
            needs_gpu=False,
        )
        for count, seconds in {1: 35, 2: 25, 4: 20, 8: 20, 16: 20}.items()
    ),
    *(
        _check(f"sanitizer-{x}", f"the tests under {x}", "suite:sanitized", x, seconds=65)
        for x in ("memcheck", "racecheck")
    ),
]


def select(names: Sequence[str]) -> list[Check]:
    """The smoke test, and the checks with those names or first words. With no name, all."""
    chosen = {SMOKE}
    for name in names:
        if not (found := {x for x in CHECKS if name in (x.name, x.name.partition("-")[0])}):
            raise ValueError(f"there is no check called {name!r}: --list shows them")
        chosen |= found
    return [check for check in CHECKS if check in chosen or not names]
