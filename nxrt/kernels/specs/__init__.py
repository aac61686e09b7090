"""One description for each hand-written kernel. The compiler reads them without importing Numba.

A description is a subclass of `Spec`, and a dataclass. A field of one of the types below is an
argument. Any other field is an option, which is compiled into the code. A launch fills both by
name. The kernel gets its arguments as a named tuple of int64s and pointers:

    def kernel(start: int, stop: int, args: TopIndices) -> int:
        for row in range(start, stop): ...   # threads share out the items
        return 0                             # or the number of one of `errors`, from 1
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, TypeVar, dataclass_transform

from nxrt.dtypes import DType
from nxrt.program import Kernel, Parameter

if TYPE_CHECKING:
    from nxrt.shape.dim import Dim
    from nxrt.target import Target

Function = Callable[..., Any]
_Given = TypeVar("_Given", contravariant=True)


class _Argument(Protocol[_Given]):
    """Tells mypy that a launch gives a symbolic value, and the kernel reads a concrete one."""

    def __get__(self, spec: object, owner: object) -> Any: ...
    def __set__(self, spec: object, value: _Given) -> None: ...


# Each has a role, then a `Parameter` or the name of the attribute that holds one.
# `Annotated[Out, DType.int64]` overrides the latter.
Size = Annotated[_Argument["Dim"], "size", None]
Hint = Annotated[_Argument["Dim"], "hint", None]
"""A size that only the description needs. The kernel does not get it."""
Table = Annotated[_Argument[tuple["Dim", ...]], "table", DType.int64]
Callback = Annotated[Any, "callback", DType.int64]
"""A generated kernel with its arguments, for `call_closure`."""
In = Annotated[Any, "input", "dtype"]
Indices = Annotated[In, DType.int64]
Out = Annotated[Any, "output", "dtype"]
InOut = Annotated[Any, "updated output", "dtype"]
Prefetched = Annotated[Any, "prefetched buffer", DType.uint8]
Scratch = Annotated[Any, "scratch", "dtype"]
"""A launch leaves it out, and gets `Spec.scratch` elements of the workspace."""


@dataclass_transform(kw_only_default=True, eq_default=False)
class Spec:
    errors: ClassVar[tuple[str, ...]] = ()
    framed: ClassVar[bool] = True
    """If not, the kernel has no `start` and `stop`, and its arguments are those of a C function."""
    _marks: ClassVar[dict[str, tuple[Any, ...]]]
    """Each field's role and type. An option has none."""

    def __init_subclass__(cls) -> None:
        made: Any = dataclass(cls, eq=False, repr=False, kw_only=True)
        cls._marks = {x.name: getattr(x.type, "__metadata__", ()) for x in fields(made)}

    @classmethod
    def unbound(cls, **options: Any) -> Spec:
        """With None for every argument. That is enough for `build` and `kernel`."""
        return cls(**dict.fromkeys(cls._marks) | options)

    def build(self, target: Any) -> Function:
        """Imports the kernel, and specializes it. The cache's key follows that import."""
        raise NotImplementedError

    def work(self, target: Target) -> tuple[Dim, Dim]:
        """How many independent items there are, and roughly the cycles that each takes."""
        raise NotImplementedError

    def scratch(self) -> Dim:
        raise NotImplementedError

    def signature(self) -> dict[str, tuple[str, Parameter]]:
        """The role and the type of each argument that the kernel gets, in the order of passing."""
        return {
            name: (marks[0], getattr(self, marks[-1]) if type(marks[-1]) is str else marks[-1])
            for name, marks in self._marks.items()
            if marks and marks[0] != "hint"
        }

    def kernel(self) -> Kernel:
        spec, signature = type(self), self.signature()
        name = re.sub("(?<=.)(?=[A-Z])", "_", spec.__name__).lower()
        options = tuple((x, getattr(self, x)) for x, marks in self._marks.items() if not marks)
        parameters = (*[None] * 2 * self.framed, *(kind for _, kind in signature.values()))
        direct = 2 if self.framed else len(parameters)
        return Kernel(name, parameters, direct, "", self.framed, spec, options, tuple(signature))
