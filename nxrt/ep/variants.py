"""A partition: its variants, and the state that the native `Compute` reads.

A variant is a program for the inputs that pass its guards. A run enters Python only to get a new
one, or to report an error:

    for variant in variants:  # native code
        if its guards accept the inputs: return run(variant)
    report(NO_VARIANT)        # Python plans and links one, and the run tries again
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from nxrt import bytecode
from nxrt.abi import api, guard
from nxrt.abi.session_options import cpu_memory_info
from nxrt.abi.structs import Struct
from nxrt.bytecode import Event, Fed, Slot, State
from nxrt.compiler.unit import Part, Planned, Unit, error_in
from nxrt.dtypes import Array, DType
from nxrt.errors import NxrtError
from nxrt.graph import Graph
from nxrt.jit import cache, loader
from nxrt.runtime import failures, hooks
from nxrt.runtime.entry_points import EXECUTOR
from nxrt.runtime.error_classes import classified
from nxrt.runtime.slots import RunSlots
from nxrt.system.threads import undisturbed
from nxrt.target import Target

if TYPE_CHECKING:
    from nxrt.compiler.lowering import Feed
    from nxrt.compiler.planner import Planner
    from nxrt.ep.samples import Notes

MAX_VARIANTS = 64
"""Beyond this many, the oldest but the first is dropped, and built again if it is needed."""


def planner_for(unit: Unit) -> Planner:
    """The passes are imported only here: a program that was stored runs without them."""
    from nxrt.compiler.planner import Planner

    return Planner(unit)


class Variant:
    """A program, linked to kernels and weights in this process."""

    def __init__(self, planned: Planned, links: Mapping[int, int]) -> None:
        """`links` has the address that each register of a kernel or a weight gets."""
        self.program = program = planned.program
        self.waves = planned.waves
        """The program's launches, for a profiler. Empty unless the unit keeps plans."""
        self._registers = program.registers.copy()
        self._registers[list(links)] = list(links.values())
        self.header = np.zeros(len(bytecode.Variant), np.int64)
        self.header[bytecode.Variant.CODE] = program.code.ctypes.data
        self.header[bytecode.Variant.REGISTERS] = self._registers.ctypes.data
        self.header[bytecode.Variant.REGISTER_COUNT] = self._registers.size
        self.address: int = self.header.ctypes.data


def _positions(names: Sequence[str], among: Sequence[str]) -> Array:
    positions = {name: position for position, name in enumerate(among)}
    return np.array([positions[name] for name in names], np.int64)


class Partition:
    """As it is, it runs on the CPU. A GPU's overrides how it links and reads memory."""

    def __init__(self, part: Part, fused: Graph, slots: RunSlots) -> None:
        """`fused` lists the inputs and outputs in the order of ORT's kernel context."""
        unit = part.unit
        self.graph, self.target = unit.graph, unit.target
        self._orders = (
            _positions(part.inputs, fused.inputs),
            _positions(part.outputs, fused.outputs),
        )
        self._output_names = part.outputs
        self.variants: list[Variant] = []
        self._retired: list[Variant] = []
        self._asked_for: dict[int, Variant | None] = {}
        """The variant that was last built for a run, by the address of that run's inputs.

        None if it came from the cache, and so may not suit that run.
        """
        self.notes: Notes | None = None
        """Told of each run that asks for a variant, while samples are tried."""
        self._unit, self._slots = unit, slots
        self._lock = threading.Lock()

        # A weak reference, so that the weights go with the session and not at the next collection.
        this = weakref.proxy(self)
        self._callback = guard.status_callback(lambda *words: this._report(*words), 4)
        self._state = np.zeros(len(State), np.int64)
        self._state[State.INPUT_COUNT] = len(self.graph.inputs)
        self._state[[State.CORES, State.WATCH]] = self.target.cores, hooks.WATCH_ADDRESS
        self._state[State.MEMORY_INFO] = cpu_memory_info() if slots.borrows else 0
        self._state[State.SLOTS], self._state[State.REPORT] = slots.address, self._callback.address
        self._state[[State.INPUT_ORDER, State.OUTPUT_ORDER]] = [x.ctypes.data for x in self._orders]
        for word in list(State)[State.RUN_TASK + 1 :]:
            find = api.function_address if word.name[0].isupper() else loader.c_function
            self._state[word] = find(word.name)
        self.compute: int = self._load_executor(part.executor)
        self.state: int = self._state.ctypes.data

        for planned in part.variants:
            self._add_variant(planned)

    def attach(self, ep: Struct) -> None:
        hooks.install(ep, self._slots.release)

    def read(self, address: int, size: int) -> bytes:
        """Some bytes of a run's input."""
        return ctypes.string_at(address, size)

    def _load_executor(self, stored: Sequence[str]) -> int:
        """Gives the address of `Compute`, and puts what else it needs in the state."""
        addresses = cache.addresses(stored or EXECUTOR, cast(Target, self.target))
        compute, self._state[State.RUN_TASK] = addresses.values()
        return compute

    def _link(self, planned: Planned) -> Variant:
        program, target = planned.program, cast(Target, self.target)
        if planned.dump:
            planned.dump.write_code(lambda kernel: cache.listings(kernel, target), "ll", "s")
        addresses = cache.addresses(program.kernels.values(), target)
        links = {register: addresses[kernel] for register, kernel in program.kernels.items()}
        return Variant(
            planned, links | {x: each.ctypes.data for x, each in program.weights.items()}
        )

    def _add_variant(self, planned: Planned) -> None:
        """Appends to the linked list of variants, which other runs may be walking.

        They load each link with acquire ordering, and `exchange` releases the new variant.
        Ctrl-C may come at any step, so what is linked stays alive and all links are set anew.
        """
        variants = [*self.variants, self._link(planned)]
        if len(variants) > MAX_VARIANTS:
            self._retired.append(variants.pop(1))
        self.variants, following = variants, 0
        for variant in reversed(variants):
            hooks.exchange(variant.address + 8 * bytecode.Variant.NEXT, following)
            following = variant.address
        hooks.exchange(self.state + 8 * State.FIRST_VARIANT, following)
        if self._slots.busy <= 1:
            # No other run can be inside a variant that is unlinked.
            self._retired.clear()

    @undisturbed()
    def _report(self, event: int, a: int, b: int, c: int) -> None:
        """The executor's callback. `bytecode.Event` says what `a`, `b` and `c` are."""
        # Other runs may have pushed out the new variant before its own run could try it.
        was_dropped = event == Event.STILL_NO_VARIANT and self._asked_for[a] not in self.variants
        if event == Event.NO_VARIANT or was_dropped:
            with self._lock:
                # Samples must be planned, to find what they need.
                later = None if self.notes else self._unit.later_plans
                plan = functools.partial(self._plan_for, a)
                stored = later.next_stored(self._unit) if later else None
                self._add_variant(stored or (later.add(self._unit, plan) if later else plan()))
                self._asked_for[a] = None if stored else self.variants[-1]
        elif event == Event.KERNEL_FAILED:
            variant = next(v for v in (*self.variants, *self._retired) if v.address == a)
            raise classified(failures.message_for(c, variant.program.errors[b]), self.graph)
        elif event == Event.OUTPUTS_OVERLAP:
            first, second = self._output_names[a], self._output_names[b]
            raise NxrtError(f"the outputs {first!r} and {second!r} are bound to overlapping memory")
        elif event == Event.NO_OUTPUT:
            raise self._output_error(a, api.take_message(b))
        elif event == Event.OUT_OF_MEMORY and c < Slot.WORKSPACE:
            raise error_in(self.graph, f"cannot allocate {b:,} bytes")
        elif event == Event.OUT_OF_MEMORY:
            depth = (c - Slot.WORKSPACE) // 2
            with self._lock:
                raise planner_for(self._unit).no_workspace(self._feeds(a), depth, b)
        elif event == Event.TERMINATED:
            # In ORT's words, which callers match.
            raise error_in(self.graph, "Exiting due to terminate flag being set to true.")
        elif event == Event.OVERFLOW:
            raise planner_for(self._unit).overflow(self._feeds(a))
        else:
            raise RuntimeError(
                error_in(self.graph, "a new variant does not accept the inputs it was built for")
            )

    def _output_error(self, position: int, cause: str) -> NxrtError:
        name = self.graph.outputs[position]
        node = next((node for node in self.graph.nodes if name in node.outputs), None)
        return error_in(self.graph, f"its output {name!r}: {cause}", node)

    def _plan_for(self, inputs: int) -> Planned:
        feeds = self._feeds(inputs)
        try:
            noted = self.notes.taking(self.graph, feeds) if self.notes else feeds
            return planner_for(self._unit).plan(noted)
        except NxrtError as error:
            raise classified(str(error), self.graph) from None

    def _feeds(self, table: int) -> list[Feed]:
        return [
            self._feed(table + 8 * Fed.WORDS * position, self.graph.types[name].dtype)
            for position, name in enumerate(self.graph.inputs)
        ]

    def _feed(self, entry: int, dtype: DType | None) -> Feed:
        from nxrt.compiler.lowering import Feed

        assert dtype is not None
        words, width = api.read_words(entry, Fed.WORDS), dtype.itemsize
        this = weakref.proxy(self)  # A feed ends up in the lowering's cycles.

        def element(index: int) -> int:
            raw = this.read(words[Fed.DATA] + index * width, width)
            return int.from_bytes(raw, "little", signed=True)

        return Feed(tuple(api.read_words(words[Fed.SHAPE], words[Fed.RANK])), element)
