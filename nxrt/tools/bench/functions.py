"""A Python callable as an engine: a function of NumPy, SciPy or PyTorch, or the user's own."""

import functools
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nxrt.tools.bench.engines import Engine, Feeds, Outputs, Session

_THREAD_POOLS = "OMP", "OPENBLAS", "MKL", "NUMBA"


@dataclass(frozen=True)
class Function(Engine):
    name = "function"
    package = "numpy"
    pickled: bytes = b""
    """The callable, pickled by value, so that one from a notebook's cell reaches the worker."""
    operands: Sequence[Any] = ()
    """Its arguments in order: the name of a feed, a constant array, or None."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    output_count: int = 1
    may_take_tensors: bool = False
    """Whether the caller has imported PyTorch."""

    def environment(self, threads: int) -> dict[str, str]:
        return {f"{pool}_NUM_THREADS": str(threads) for pool in _THREAD_POOLS}

    def import_libraries(self) -> None:
        pickle.loads(self.pickled)

    def load(self, path: str, threads: int) -> Session:
        function = pickle.loads(self.pickled)
        prepared: tuple[Feeds | None, Callable[[], Any]] = None, function

        def run(feeds: Feeds) -> Any:
            nonlocal prepared
            if prepared[0] is feeds:
                return prepared[1]()
            call, result = self._first_call(function, feeds)
            prepared = feeds, call
            return result

        return Session(run, outputs=self._outputs)

    def _first_call(self, function: Any, feeds: Feeds) -> tuple[Callable[[], Any], Any]:
        """Tries arrays, and then PyTorch's tensors. Later calls convert nothing."""
        values = [feeds.get(x) if isinstance(x, str) else x for x in self.operands]
        try:
            call = bind(function, values, self.attributes)
            return call, call()
        except (AttributeError, TypeError):
            if not (self.may_take_tensors or "torch" in sys.modules):
                raise
        torch = importlib.import_module("torch")
        torch.set_grad_enabled(False)
        tensors = [torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x for x in values]
        call = bind(function, tensors, self.attributes)
        return call, call()

    def _outputs(self, returned: Any) -> Outputs:
        several = isinstance(returned, tuple) or (
            self.output_count > 1 and isinstance(returned, list)
        )
        results = returned if several else [returned]
        return [np.asarray(x.detach()) if hasattr(x, "detach") else x for x in results]


def bind(function: Any, values: list[Any], attributes: Mapping[str, Any]) -> Callable[[], Any]:
    """The call of a user's function, with those attributes that it has a parameter for.

    Inputs go by position. Omitted ones at the end are left out if the function does without them.
    """
    fewer = list(values)
    while fewer and fewer[-1] is None:
        fewer.pop()
    if isinstance(function, np.ufunc):
        return functools.partial(function, *fewer)
    try:
        signature = inspect.signature(
            getattr(function, "forward", function)
        )  # As a torch Module has.
    except (TypeError, ValueError):  # Many functions in C have none.
        return functools.partial(function, *fewer, **attributes)
    if not any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
        attributes = {name: x for name, x in attributes.items() if name in signature.parameters}
    try:
        signature.bind(*fewer, **attributes)
    except TypeError:
        fewer = values
    return functools.partial(function, *fewer, **attributes)
