"""What a GPU's programs need besides the CPU's: a status word, and parameters for the driver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nxrt.bytecode import Job, Op
from nxrt.compiler.assemble.assembler import Assembler
from nxrt.compiler.cuda.source import STATUS
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Launch, Wave
from nxrt.dtypes import Array


class CudaAssembler(Assembler):
    _alignment, _gap = 256, 0

    def __init__(self, quantized: Mapping[int, Array], errors: Sequence[str]) -> None:
        """`quantized` has the constants that kernels read as inputs, by their negative positions.

        `errors` has the message for each code, from 1, that a kernel may leave in `STATUS`.
        """
        super().__init__()
        self._messages, self._status = errors, 0
        self._quantized = {position: self.allocate() for position in quantized}
        self.weights = {self._quantized[position]: x for position, x in quantized.items()}

    def base(self, buffer: Buffer) -> int:
        if buffer is STATUS:
            return self._status
        if buffer.kind == "input" and buffer.position in self._quantized:
            return self._quantized[buffer.position]
        return super().base(buffer)

    def run(self, waves: Sequence[Wave]) -> None:
        if self._messages:
            self._status = self.computed(Op.STATUS)
        super().run(waves)
        if self._messages:
            self.emit(Op.CHECK_STATUS, self._status, self._failures(*self._messages))

    def _describe(self, job: int, launch: Launch) -> None:
        arguments = launch.closure.arguments
        self.emit(Op.REGISTER, self.table(arguments + (0,) * len(arguments)), into=job + Job.FRAME)
        self.set(job + Job.ARGUMENTS, len(arguments))
