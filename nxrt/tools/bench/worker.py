"""The parent's handle on a worker process. Between calls it is suspended, so no thread spins."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from nxrt.system.processes import describe_exit, resume, suspend
from nxrt.tools.bench.subject import Subject

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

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
        self._connection: Connection[Any, Any]
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "nxrt.tools.bench.serve", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={**_environment(), **(environment or {})},
            )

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
        resume(self._process)
        result: _Result
        try:
            self._connection.send((method, arguments, keywords))
            if not self._connection.poll(self._timeout_seconds):
                self._process.kill()
                raise WorkerError(f"no answer within {self._timeout_seconds:g} s")
            failure, result = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerError(self._cause_of_death()) from None
        suspend(self._process)
        if failure is not None:
            raise WorkerError(failure)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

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
