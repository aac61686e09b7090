"""Writes each of the compiler's forms as text for people."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from nxrt.bytecode import OPERANDS, Op
from nxrt.compiler.fusion import scalars
from nxrt.compiler.fusion.indexing import Affine, Axis
from nxrt.compiler.fusion.nest import Nest
from nxrt.compiler.fusion.steps import AttentionStep, CallStep, ChainStep, LoopStep, Step, Store
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address, Closure, Launch
from nxrt.compiler.lowering import Lowered
from nxrt.primitives.calls import External
from nxrt.primitives.tensor import Tensor, walk
from nxrt.program import Kernel, Program

_SHOWN_ELSEWHERE = {"dtype", "shape", "inputs", "origin"}
_LONGEST_FORMULA = 40
"""A longer one gets a name, and is spelled out below the listing."""


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _is_plain(value: object) -> bool:
    """Whether its `str` is short and says what it is."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float) or type(value).__module__.startswith("nxrt.shape")


class Listing:
    """One for all the forms of a variant, so that a buffer or a kernel keeps its name."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[object, int]] = defaultdict(dict)

    def _name(self, prefix: str, item: object) -> str:
        numbers = self._numbers[prefix]
        return f"{prefix}{numbers.setdefault(item, len(numbers))}"

    def kernel_name(self, kernel: Kernel) -> str:
        return self._name(f"{kernel.name}_", kernel)

    def text(self, form: Any) -> str:
        if isinstance(form, Lowered):
            guards = (f"guard {guard}" for guard in dict.fromkeys(form.guards))
            lines: Iterable[str] = (*guards, *self._primitives(form.outputs))
        elif isinstance(form, Program):
            lines = self._program(form)
        elif form and isinstance(form[0], Tensor):
            lines = self._primitives(form)
        else:
            lines = itertools.chain.from_iterable(itertools.starmap(self._entry, enumerate(form)))
        text = "".join(f"{line}\n" for line in lines)
        formulas = self._numbers.pop("size", {})
        return text + "".join(f"size{number} = {formula}\n" for formula, number in formulas.items())

    def _primitives(self, outputs: Sequence[Tensor]) -> Iterator[str]:
        names = {tensor: f"t{number}" for number, tensor in enumerate(walk(outputs))}
        origin = None
        for x, name in names.items():
            if x.origin not in (None, origin) and (origin := x.origin):
                yield f"# {origin.label}"
            own = (
                (f.name, getattr(x, f.name)) for f in fields(x) if f.name not in _SHOWN_ELSEWHERE
            )
            details = (f"{key}={value!r}" for key, value in own if value != "" and _is_plain(value))
            operands = _listed((*(names[source] for source in x.inputs), *details))
            yield f"{name}: {x.dtype}[{_listed(x.shape)}] = {type(x).__name__}({operands})"
        yield f"return {_listed(names[x] for x in outputs)}"

    def _entry(self, number: int, item: Step | Launch | list[Launch]) -> Iterator[str]:
        if isinstance(item, list):
            yield f"wave {number}: {_listed(self.kernel_name(x.closure.kernel) for x in item)}"
            return
        lines = self._launch(item) if isinstance(item, Launch) else self._step(item)
        yield f"{number}. {next(lines)}"
        yield from (f"    {line}" for line in lines)

    def _buffer(self, buffer: Buffer) -> str:
        if buffer.kind in ("input", "output"):
            return f"{buffer.kind}{buffer.position}"
        return self._name("weight" if buffer.kind == "weight" else "temp", buffer)

    def _position(self, position: Affine) -> str:
        terms = [
            self._name("i", axis) + ("" if step == 1 else f" * {_bracketed(step)}")
            for axis, step in position.terms
        ]
        return " + ".join([*terms, *[str(position.offset)] * (position.offset != 0 or not terms)])

    def _ranges(self, axes: Iterable[Axis]) -> str:
        return _listed(f"{self._name('i', axis)} < {axis.size}" for axis in axes)

    def _scalars(self, value: scalars.Scalar, names: dict[scalars.Scalar, str]) -> Iterator[str]:
        """A line for each operation. Reads and literals are written where they are used."""
        for node in scalars.reachable([value]):
            operands = [names[x] for x in node.operands]
            match node:
                case scalars.Literal():
                    names[node] = node.text
                case scalars.Load():
                    steps = (f" + {x} * {n}" for x, n in zip(operands, node.strides, strict=True))
                    place = self._position(node.position) + "".join(steps)
                    names[node] = f"{self._buffer(node.buffer)}[{place}]"
                case scalars.Tile():
                    names[node] = type(node.product).__name__.lower()
                case scalars.Counted():
                    names[node] = self._position(node.position)
                case _:
                    if isinstance(node, scalars.Fold):
                        operands[0] += f" for {self._ranges(node.over)}"
                    if getattr(node, "op", "") == "convert":
                        operands.append(str(node.dtype))
                    function = getattr(node, "op", type(node).__name__.lower())
                    function = f"reduce_{function}" if isinstance(node, scalars.Fold) else function
                    names[node] = f"v{sum(name.startswith('v') for name in names.values())}"
                    yield f"{names[node]} = {function}({_listed(operands)})"

    def _assignment(self, target: str, value: scalars.Scalar) -> Iterator[str]:
        names: dict[scalars.Scalar, str] = {}
        yield from self._scalars(value, names)
        yield f"{target} = {names[value]}"

    def _store(self, store: Store) -> Iterator[str]:
        target = f"{self._buffer(store.buffer)}[{self._position(store.position)}]"
        yield from self._assignment(target, store.value)
        yield f"in memory because {store.buffer.reason}"

    def _roles(self, nest: Nest) -> str:
        roles = (
            ("vectors along " if block.vectorised else "unrolled along ")
            + self._name("i", loop.axes[-1])
            for block in nest.blocks()
            for loop in block.loops
            if block.vectorised or block.blocked
        )
        return _listed(sorted(roles))

    def _step(self, step: Step) -> Iterator[str]:
        if isinstance(step, CallStep):
            inputs, results = (
                _listed(self._buffer(place.buffer) for place in places)
                for places in (step.inputs, step.results)
            )
            operation = step.call.operation
            name = operation.name if isinstance(operation, External) else type(operation).__name__
            yield f"{results} = {name}({inputs})"
            yield "in memory because a hand-written kernel writes whole buffers"
        elif isinstance(step, ChainStep):
            yield f"depthwise, band by band, over {self._ranges(step.store.axes)}"
            if step.product is not None:
                *lines, _ = self._step(step.product)
                yield from (*lines, "in the cache only, a few rows at a time")
            yield from self._store(step.store)
        elif isinstance(step, LoopStep):
            yield f"loops over {self._ranges(step.store.axes)}; {self._roles(step.nest)}"
            if step.condition != 1:
                yield f"only if {step.condition}"
            yield from self._store(step.store)
        else:
            store = step.epilogue.store
            yield f"{type(step.product).__name__.lower()} over {self._ranges(store.axes)}"
            parts = ("query", "key", "value", "logits") if isinstance(step, AttentionStep) else "ab"
            for name in parts:
                if isinstance(value := getattr(step, name), scalars.Scalar):
                    yield from self._assignment(name, value)
                else:
                    yield f"{name} = packed weights"
            yield from self._store(store)

    def _argument(self, argument: object) -> str:
        if isinstance(argument, Address):
            offset = "" if argument.offset == 0 else f" + {argument.offset}"
            return self._buffer(argument.buffer) + offset
        if isinstance(argument, Closure):
            labels = itertools.chain((f"{x}=" for x in argument.kernel.names), itertools.repeat(""))
            arguments = _listed(map(str.__add__, labels, map(self._argument, argument.arguments)))
            return f"{self.kernel_name(argument.kernel)}({arguments})"
        text = str(argument)
        return text if len(text) <= _LONGEST_FORMULA else self._name("size", text)

    def _launch(self, launch: Launch) -> Iterator[str]:
        yield self._argument(launch.closure)
        yield f"items: {self._argument(launch.items)}"
        yield f"cycles for each: {self._argument(launch.cycles)}"
        yield from (f"# {node.label}" for node in launch.nodes)

    def _program(self, program: Program) -> Iterator[str]:
        """Registers that are never written appear as their values."""
        code = program.code.tolist()
        written = {into for _, into, *_ in code}

        def register(number: int) -> str:
            if number in program.weights:
                return self._name("packed", number)
            return f"r{number}" if number in written else str(program.registers[number])

        for position, (number, into, *operands) in enumerate(code):
            op = Op(number)
            shown = (
                (f"r{x}" if kind == "t" else f"#{x}" if kind == "n" else register(x))
                for kind, x in zip(OPERANDS[op], operands, strict=False)
            )
            yield f"{position:4}  {f'r{into} = ' * bool(into)}{op.name} {_listed(shown)}".rstrip()
        for number, kernel in program.kernels.items():
            name = kernel if isinstance(kernel, str) else self.kernel_name(kernel)
            yield f"link  r{number} = {name}"


def _bracketed(size: object) -> str:
    return f"({size})" if "+" in str(size) or "- " in str(size) else str(size)
