"""nxrt and PyTorch on the first GPU, with their inputs and outputs in its memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.workload import Array
from nxrt.runtime import cuda
from scripts.validate_cuda.job import Job, Unavailable
from scripts.validate_cuda.models import Model
from tests.cuda.on_device.support import cuda_session, on_gpu

MODES = "eager", "compiled"


@dataclass(frozen=True)
class Loaded:
    run: Callable[[], object]
    """It may return before the GPU has finished."""
    output: Callable[[], Array]
    """Runs once more, and downloads the result."""


@functools.cache
def first_gpu(job: Job) -> Any:
    if job.is_mock:
        from tests.cuda.mock.driver import Gpu, MockDriver

        MockDriver([Gpu()]).install()
    if lacking := cuda.missing():
        raise Unavailable("; ".join(lacking))
    return cuda.devices()[0]


class Nxrt:
    def __init__(self, job: Job, model: Model) -> None:
        self._ordinal = first_gpu(job).ordinal
        self.session = cuda_session(model.onnx, optimize=True, device_id=self._ordinal)
        # After a failed run, Python would move the session to ORT's provider.
        self.session.disable_fallback()

    def load(self, x: Array, output_shape: tuple[int, ...]) -> Loaded:
        y = on_gpu(np.full(output_shape, np.nan, np.float32), self._ordinal)
        binding = self.session.io_binding()
        binding.bind_ortvalue_input("x", on_gpu(x, self._ordinal))
        binding.bind_ortvalue_output("y", y)
        run = functools.partial(self.session.run_with_iobinding, binding)
        return Loaded(run, lambda: (run(), y.numpy())[1])


class PyTorch:
    """In float32 throughout, as nxrt is. In a rehearsal it runs on the CPU."""

    def __init__(self, job: Job, model: Model) -> None:
        if not find_spec("torch"):
            raise Unavailable("PyTorch is not installed")
        import torch

        from scripts.validate_cuda.modules import MODULES

        if not (job.is_mock or torch.cuda.is_available()):
            raise Unavailable(f"PyTorch {torch.__version__} sees no GPU")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        torch.set_grad_enabled(False)
        device = (
            torch.device("cpu") if job.is_mock else torch.device("cuda", first_gpu(job).ordinal)
        )
        self.synchronize = functools.partial(torch.get_device_module(device).synchronize, device)
        """Waits for nxrt's work too, since the two share the GPU's primary context."""
        self._upload = lambda array: torch.from_numpy(array).to(device)
        self._module = MODULES[model.name](model).eval().to(device)
        # Block sizes that were tuned while other checks shared the GPU must not be kept.
        self._compile = functools.partial(
            torch.compile, fullgraph=True, dynamic=False, options={"autotune_local_cache": False}
        )

    def load(self, x: Array, mode: str) -> Loaded:
        module = self._compile(self._module) if mode == "compiled" else self._module
        run = functools.partial(module, self._upload(x))
        return Loaded(run, lambda: run().cpu().numpy())

    def copy(self, x: Array) -> Callable[[], object]:
        """Gives a copy from one place in the GPU to another."""
        source = self._upload(x)
        return functools.partial(source.clone().copy_, source)
