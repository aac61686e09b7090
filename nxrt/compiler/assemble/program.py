"""Assembles launches into a program: bytecode, initial registers, and what to link into them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nxrt.bytecode import STRINGS_DEPTH, Extent, Op
from nxrt.compiler.assemble.assembler import Assembler, Frame
from nxrt.compiler.assemble.guard_pages import GuardingAssembler
from nxrt.compiler.launch import Wave
from nxrt.compiler.lowering import Lowered
from nxrt.options import guarded_side
from nxrt.program import Program


def _twins(lowered: Lowered, waves: Sequence[Wave]) -> dict[int, int]:
    """Maps each input that is only copied to one output to that output: the two may alias."""
    targets: dict[int, set[int | None]] = {position: {None} for position in lowered.control_inputs}
    for launch in (launch for wave in waves for launch in wave):
        copied = launch.copied_input
        for address in launch.addresses:
            if address.buffer.kind == "input" and address.reads:
                targets.setdefault(address.buffer.position, set()).add(copied and copied[1])
    only = {position: found.pop() for position, found in targets.items() if len(found) == 1}
    return {position: output for position, output in only.items() if output is not None}


def _place_strings(assembler: Assembler, lowered: Lowered, outputs: Sequence[int]) -> None:
    """Kernels write an output of strings as int64 offsets, into a workspace of their own."""
    sizes = [8 * lowered.outputs[position].size for position in lowered.texts]
    for number, position in enumerate(lowered.texts):
        area = assembler.computed(Op.WORKSPACE, assembler.dim(sum(sizes)), STRINGS_DEPTH)
        assembler.emit(Op.ADD, area, assembler.dim(sum(sizes[:number])), into=outputs[position])


def _write_strings(assembler: Assembler, lowered: Lowered) -> None:
    for position, text in lowered.texts.items():
        output, words = lowered.outputs[position], np.frombuffer(text + bytes(-len(text) % 8), "i8")
        table = assembler.table((tuple(words.tolist()), 0, output.size, *output.shape))
        assembler.move(table + 1, assembler.frame.outputs[position])
        assembler.emit(Op.STRINGS, position, table, output.rank)


def _bind(assembler: Assembler, lowered: Lowered, twins: dict[int, int]) -> Frame:
    """Emit the code that gets the outputs from ORT, and copies any input that overlaps one."""
    tensors, count = [*lowered.inputs, *lowered.outputs], len(lowered.inputs)
    first = assembler.allocate(Extent.WORDS * len(tensors))
    extents = range(first, first + Extent.WORDS * len(tensors), Extent.WORDS)
    addresses = [extent + Extent.ADDRESS for extent in extents]
    for extent, tensor in zip(extents, tensors, strict=True):
        assembler.set(extent + Extent.BYTES, tensor.size * tensor.dtype.itemsize)
        assembler.set(extent + Extent.ELEMENT_BYTES, tensor.dtype.itemsize)
    for position, output in enumerate(lowered.outputs):
        if position not in lowered.texts:
            shape, into = assembler.table(output.shape), addresses[count + position]
            assembler.emit(Op.OUTPUT, position, shape, output.rank, into=into)
    _place_strings(assembler, lowered, addresses[count:])
    for position in range(count):
        assembler.emit(Op.INPUT, position, into=addresses[position])
        if position in twins:
            assembler.move(extents[position] + Extent.TWIN, addresses[count + twins[position]])
    assembler.emit(Op.DETACH, first, len(lowered.outputs))
    return Frame(addresses[:count], addresses[count:])


def assemble(
    waves: Sequence[Wave], lowered: Lowered, assembler: Assembler | None = None
) -> Program:
    """`assembler` is a fresh one, by default the CPU's."""
    side = guarded_side()
    assembler = assembler or (GuardingAssembler(side) if side else Assembler())
    for fed in lowered.inputs:
        rank = assembler.computed(Op.RANK, fed.position)
        assembler.emit(Op.GUARD, assembler.computed(Op.EQUAL, rank, assembler.dim(fed.rank)))
    for guard in dict.fromkeys(lowered.guards):
        assembler.emit(Op.GUARD, assembler.dim(guard))
    assembler.frame = _bind(assembler, lowered, _twins(lowered, waves))
    assembler.run(waves)
    _write_strings(assembler, lowered)
    assembler.emit(Op.END)
    code, registers = (np.array(words, np.int64) for words in (assembler.code, assembler.registers))
    links = assembler.kernels, assembler.weights
    return Program(code, registers, *links, assembler.errors, assembler.measured)
