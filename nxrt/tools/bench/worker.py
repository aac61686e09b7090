"""The parent's handle on a worker process. Between calls it is suspended, so no thread spins."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from nxrt.system.processes import describe_exit
from nxrt.system.workers import Workers
from nxrt.tools.bench.subject import Subject

Model = str | os.PathLike[str] | bytes
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class WorkerError(Exception):
    """A worker raised, died or hung."""


class Worker:
    """Create, use and close it on one thread: Linux kills the worker when that thread ends."""

    def __init__(
        self, timeout_seconds: float, environment: Mapping[str, str] | None = None
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = {**_environment(), **(environment or {})}
        self._workers = Workers(["-m", "nxrt.tools.bench.serve"], 1, environment, self._log)
        [self._process], [self._connection] = self._workers.processes, self._workers.pipes

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(
        self,
        method: Callable[Concatenate[Subject, _Arguments], _Result],
        /,
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Resumes the worker, calls `method` on its subject, and stops it again."""
        self._workers.resume()
        result: _Result
        try:
            self._connection.send((method, arguments, keywords))
            if not self._has_answered():
                self._process.kill()
                raise WorkerError(f"no answer within {self._timeout_seconds:g} s")
            failure, result = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerError(self._cause_of_death()) from None
        self._workers.suspend()
        if failure is not None:
            raise WorkerError(failure)
        return result

    def close(self) -> None:
        self._workers.close()
        self._log.close()

    def _has_answered(self) -> bool:
        while True:
            with suppress(InterruptedError):  # On Windows, after a Ctrl-C that raised nothing.
                return bool(self._connection.poll(self._timeout_seconds))

    def _cause_of_death(self) -> str:
        cause = describe_exit(self._process.wait())
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([cause, *last_line])


def _environment() -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's pool has no work here.
        "ORT_DISABLE_TELEMETRY": "1",
    }


@contextmanager
def model_file(model: Model) -> Iterator[str]:
    """A path to `model`. Given bytes, a session would keep them and seem to need more memory."""
    if not isinstance(model, bytes):
        yield os.fspath(model)
        return
    with tempfile.TemporaryDirectory(prefix="nxrt-bench-") as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model)
        yield str(path)
