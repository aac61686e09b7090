"""The executor on a GPU. The bytecode runs on the host, and a launch is a call into the driver.

All of nxrt's work on a GPU is queued on one stream, so a run need not wait for its kernels: what
reads their results, or uses their memory next, is queued behind them. ORT waits at the end of
`Run`. A run does wait for a number that it reads, before it calls Python, and if ORT gives it
another stream than that one.
"""

from __future__ import annotations

from nxrt.bytecode import STATUS_DEPTH, Event, Extent, Gpu, Job, Op, Slot, State, Variant
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.native import address_of, call
from nxrt.kernels.dsl.values import Pointer, Value, Variable, loop, when, where
from nxrt.runtime.entry_points import ComputeOnGpu
from nxrt.runtime.executor.interpreter import Handler, Interpreter, run_variants
from nxrt.runtime.executor.run import Run, Word, words_at
from nxrt.runtime.executor.waves import each_job

_MAX_BLOCKS = 2**31 - 1
_MAX_BYTES = 1 << 56
_GRAIN = 512
_OUT_OF_MEMORY = 2
"""The driver's `CUDA_ERROR_OUT_OF_MEMORY`."""


class GpuRun(Run):
    """Has the GPU's context current until `finish`, which gives the thread its own back."""

    def __init__(self, state: Pointer, context: Value) -> None:
        self._gpu = words_at(load(state + State.GPU))
        self._stream, self._is_current = (Variable(context.constant(0)) for _ in range(2))
        super().__init__(state, context)
        with when(self.is_ok, likely=True):
            get_stream = load(self._gpu + Gpu.KernelContext_GetGPUComputeStream)
            self._status.value = call(get_stream, context, self._found)
        self._stream.value = load(self._found)
        self.drive(Gpu.cuCtxPushCurrent_v2, load(self._gpu + Gpu.CONTEXT))
        self._is_current.value = where(self.is_ok, self.word(1), 0)
        with when(self._is_on_other_stream, likely=False):
            self.drive(Gpu.cuStreamSynchronize, load(self._gpu + Gpu.STREAM))

    @property
    def _is_on_other_stream(self) -> Value:
        return self._stream.value != load(self._gpu + Gpu.STREAM)

    def _result_of(self, function: Gpu, *arguments: Word) -> Value:
        """A `CUresult`, which fills only the low half of a word."""
        words = (self.word(x) if isinstance(x, int) else x for x in arguments)
        return call(load(self._gpu + function), *words) & 0xFFFF_FFFF

    def _require(self, function: Gpu, result: Value) -> None:
        with when(result != 0, likely=False):
            super().report(Event.DRIVER_FAILED, function, result)

    def drive(self, function: Gpu, *arguments: Word) -> None:
        """Call the driver, unless the run has failed already."""
        with when(self.is_ok, likely=True):
            self._require(function, self._result_of(function, *arguments))

    def wait(self) -> None:
        self.drive(Gpu.cuStreamSynchronize, self._stream.value)

    def report(self, event: Event | Value, a: Word = 0, b: Word = 0, c: Word = 0) -> None:
        """Python may read control tensors, on a stream of its own choice."""
        self.wait()
        super().report(event, a, b, c)

    def finish(self) -> Value:
        with when(self._is_current.value != 0, likely=True):
            with when(self._is_on_other_stream | ~self.is_ok, likely=False):
                wait = Gpu.cuStreamSynchronize
                self._require(wait, self._result_of(wait, self._stream.value))
            self._result_of(Gpu.cuCtxPopCurrent_v2, self._found)
        return super().finish()

    def reserve_bulk(self, which: Slot | Value, size: Value) -> Value:
        return self._reserve(which, size, self._allocate)

    def _allocate(self, area: Pointer, size: Value) -> None:
        with when(self.is_ok & (load(area) != 0)):
            self.wait()  # An earlier run's kernels may still use it.
            self.drive(Gpu.cuMemFree_v2, load(area))
            with when(self.is_ok):
                store(area, self.word(0))
                store(area + 1, self.word(0))
        exact = where(size < _MAX_BYTES, (size + _GRAIN) & -_GRAIN, _MAX_BYTES)
        # Growing is slow, so leave room for it.
        self._try_to_allocate(area, exact + (exact >> 2))
        with when(load(area) == 0):
            self.report(Event.MEMORY_IS_SHORT)
            self._try_to_allocate(area, exact)

    def _try_to_allocate(self, area: Pointer, capacity: Value) -> None:
        with when(self.is_ok):
            result = self._result_of(Gpu.cuMemAlloc_v2, self._found, capacity)
            self._require(Gpu.cuMemAlloc_v2, where(result == _OUT_OF_MEMORY, 0, result))
            with when(result == 0):
                store(area, load(self._found))
                store(area + 1, capacity)

    def on_host(self, address: Value, size: Value) -> Value:
        word = self._slot + Slot.DOWNLOAD
        self.drive(Gpu.cuMemcpyDtoHAsync_v2, word, address, size, self._stream.value)
        self.wait()
        return address_of(word)

    def copy(self, to: Value, source: Value, size: Value) -> None:
        self.drive(Gpu.cuMemcpyDtoDAsync_v2, to, source, size, self._stream.value)

    def zeroed_status(self) -> Value:
        address = self.reserve_bulk(self.word(Slot.WORKSPACE + 2 * STATUS_DEPTH), self.word(8))
        self.drive(Gpu.cuMemsetD8Async, address, 0, 8, self._stream.value)
        return address

    def detach(self, inputs: Pointer, extents: Pointer, output_count: Value) -> None:
        """Kernels trust their addresses, and one fault ends all work in the GPU's context."""
        outputs = extents + load(self.state + State.INPUT_COUNT) * Extent.WORDS
        with loop(0, output_count) as position:
            output = outputs + position * Extent.WORDS
            size = load(output + Extent.BYTES)
            # ORT makes a tensor around whatever an allocator gives it.
            with when((size > 0) & (load(output + Extent.ADDRESS) == 0), likely=False):
                self.report(Event.NO_OUTPUT_MEMORY, position, size)
            with when((size > 0) & _is_unaligned(output), likely=False):
                self.report(Event.UNALIGNED_OUTPUT, position)
        super().detach(inputs, extents, output_count)

    def _must_copy(self, fed: Pointer, outputs: Pointer, count: Value) -> Value:
        return super()._must_copy(fed, outputs, count) | _is_unaligned(fed)

    def launch(self, job: Pointer) -> None:
        blocks, count = load(job + Job.ITEMS), load(job + Job.ARGUMENTS)
        with when(blocks > _MAX_BLOCKS, likely=False):
            self.report(Event.TOO_MANY_BLOCKS)
        with when(blocks > 0):
            # The driver takes the address of each parameter, and copies the values at once.
            frame = words_at(load(job + Job.FRAME))
            with loop(0, count) as i:
                store(frame + count + i, address_of(frame + i))
            grid = blocks, 1, 1, load(self._gpu + Gpu.THREADS), 1, 1
            function, stream = load(job + Job.FUNCTION), self._stream.value
            self.drive(Gpu.cuLaunchKernel, function, *grid, 0, stream, frame + count, 0)


def _is_unaligned(extent: Pointer) -> Value:
    return (load(extent + Extent.ADDRESS) & (load(extent + Extent.ELEMENT_BYTES) - 1)) != 0


class GpuInterpreter(Interpreter):
    _run: GpuRun

    def _handlers(self) -> dict[Op, Handler]:
        return super()._handlers() | {
            Op.STATUS: lambda *_: self._run.zeroed_status(),
            Op.CHECK_STATUS: lambda a, b, _: self._check_status(self._read(a), b),
        }

    def _check_status(self, address: Value, launch: Value) -> None:
        code = load(words_at(self._run.on_host(address, self._run.word(8))))
        self._check(where(code == 0, self._run.word(1), 0), launch, code)

    def _wait_if_timed(self) -> None:
        with when(load(self._variant + Variant.TIMINGS) != 0, likely=False):
            self._run.wait()

    def _launch(self, wave: Pointer, number: Value) -> None:
        """A wave for other sizes has no blocks, and is no step of a profile."""
        blocks = Variable(self._run.word(0))
        with each_job(wave) as job:
            blocks.value |= load(job + Job.ITEMS)
        with when(blocks.value != 0):
            self._wait_if_timed()
            super()._launch(wave, number)

    def _start(self, wave: Pointer) -> None:
        with each_job(wave) as job:
            self._run.launch(job)
        self._wait_if_timed()


@lanewise
def _compute(state: Pointer, context: Value) -> Value:
    return run_variants(GpuRun(state, context), GpuInterpreter)


def compute(args: ComputeOnGpu) -> int:
    return _compute(args.state, args.context)
