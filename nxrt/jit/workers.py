"""Compiles kernels in other processes, since Numba's lock keeps threads from helping.

There is a worker for each core (`worker.py`). A thread here hands each idle one the costliest
kernel that waits, and stores the code that comes back.
Whatever goes wrong, a job then gives None, and its caller compiles the kernel itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import sys
import threading
from collections.abc import Mapping
from multiprocessing import connection
from typing import Any

from nxrt.errors import NxrtError
from nxrt.jit import store
from nxrt.program import Kernel
from nxrt.system.forks import after_fork, delaying_forks
from nxrt.system.machine import spare_bytes, usable_cpus
from nxrt.system.processes import can_start_python
from nxrt.system.threads import deferring_ctrl_c, wait_for
from nxrt.system.workers import Workers
from nxrt.target import Target

COUNT_VARIABLE = "NXRT_COMPILE_WORKERS"
IDLE_SECONDS = 2.0
"""Workers stay this long after their last kernel, for a program's next model."""
_START_SECONDS = 60.0
_MOST_WORKERS = 8
"""With more, the largest kernel alone would decide the time."""
_WORKER_BYTES = 256 << 20
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_MAIN = "import sys; sys.path[:] = sys.argv[1:-2]; from nxrt.jit.worker import main; main()"


@dataclasses.dataclass
class _Job:
    symbol: str
    kernel: Kernel
    target: Target
    code: bytes | None = None
    is_done: threading.Event = dataclasses.field(default_factory=threading.Event)

    def finish(self, code: bytes | None) -> None:
        if code:
            store.write(self.symbol, code)
        elif _jobs.get(self.symbol) is self:
            _jobs.pop(self.symbol, None)  # Later workers may try it again.
        store.release(self.symbol)
        self.code = code
        self.is_done.set()


def _seconds(kernel: Kernel) -> float:
    """Roughly how long a kernel takes to compile."""
    if kernel.spec is None:
        return 0.03 + 0.002 * kernel.source.count("\n")
    return 1.0 if "finish" in kernel.names else 0.25  # A product has the microkernel in it.


def _worker_count() -> int:
    if chosen := os.environ.get(COUNT_VARIABLE):
        if not chosen.isdecimal():
            raise NxrtError(f"{COUNT_VARIABLE} is {chosen!r}, and must be a number from 0")
        return int(chosen)
    if not can_start_python():
        return 0
    return min(_MOST_WORKERS, usable_cpus(), spare_bytes() // _WORKER_BYTES)


def _start(count: int) -> Workers:
    search_path = [*(os.path.abspath(str(each)) for each in sys.path), _ROOT]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    # Without `site`, no start-up hook of the user's runs. Windows cannot delete a process's folder.
    return Workers(["-S", "-c", _MAIN, *search_path], count, environment, folder=_ROOT)


class _Pool:
    """The workers, from their start until they have been idle for a while or one of them fails."""

    def __init__(self, count: int) -> None:
        self.waiting: list[_Job] = []
        self.is_open = True
        self._busy: dict[Any, _Job] = {}
        self._ends: list[Any] = []
        self._bell, self._ringer = connection.Pipe(duplex=False)
        self._has_rung = False
        self._has_started = threading.Event()
        threading.Thread(target=self._run, args=(count,), name="nxrt compiler", daemon=True).start()
        self._has_started.wait()  # Forks wait too: a child would keep the workers' pipes open.

    def wake(self) -> None:
        """With `_lock` held. One ring at a time cannot fill the pipe."""
        if not (self._has_rung or self._ringer.closed):
            self._has_rung = True
            self._ringer.send(None)

    def close_files(self) -> None:
        for each in (*self._ends, self._bell, self._ringer):
            each.close()

    def _run(self, count: int) -> None:
        """Starts the workers itself, since they die with the thread that started them.

        It never delays a fork: that would wait for a thread which waits for this one.
        """
        global _has_failed
        try:
            with contextlib.closing(_start(count)) as workers:
                self._ends = workers.pipes
                self._has_started.set()
                self._serve()
        except (OSError, EOFError, pickle.PickleError):
            _has_failed = True
        finally:
            self._has_started.set()
            with _lock:
                self.is_open = False
                for job in (*self.waiting, *self._busy.values()):
                    job.finish(None)
                self.close_files()

    def _serve(self) -> None:
        """A worker's first message says that it is ready, and each later one is a kernel's code."""
        idle: list[Any] = []
        while self.is_open:
            with _lock:
                self.waiting.sort(key=lambda job: _seconds(job.kernel))
                ends = [idle.pop() for _ in range(min(len(idle), len(self.waiting)))]
                self._busy |= {end: self.waiting.pop() for end in ends}
            for end in ends:
                job = self._busy[end]
                # A fresh copy, since a kernel caches a class that cannot be pickled.
                end.send((dataclasses.replace(job.kernel), job.symbol, job.target))
            patience = None if self._busy else IDLE_SECONDS if idle else _START_SECONDS
            ready: list[Any] = connection.wait([self._bell, *self._ends], patience)
            if not ready and not idle:
                raise TimeoutError
            for end in ready:
                code = end.recv()
                if end is self._bell:
                    self._has_rung = False
                    continue
                idle.append(end)
                if end in self._busy:
                    self._busy.pop(end).finish(code or None)
            with _lock:
                self.is_open &= bool(ready or self.waiting)


_lock = threading.RLock()
_pool: _Pool | None = None
_jobs: dict[str, _Job] = {}
"""By symbol, until `result` is asked for."""
_has_failed = False


def submit(kernels: Mapping[str, Kernel], target: Target, more_follow: bool = False) -> None:
    """Starts on the kernels, if that is likely to be faster than compiling them here."""
    global _pool
    with delaying_forks(), _lock, deferring_ctrl_c():
        fresh = {
            symbol: kernel
            for symbol, kernel in kernels.items()
            if symbol not in _jobs and kernel.module.startswith("nxrt.")
        }
        count = 0
        if not (_pool and _pool.is_open):
            # This process would have to import Numba too, unless it has.
            least = 2.0 if "numba" in sys.modules else 0.0 if more_follow else 0.5
            is_worth = fresh and sum(map(_seconds, fresh.values())) >= least
            if _has_failed or not is_worth or not (count := _worker_count()):
                return
        jobs = [_Job(name, each, target) for name, each in fresh.items() if _claim(name)]
        if jobs and count:
            try:
                _pool = _Pool(count)
            except (OSError, RuntimeError):  # No file or no thread is left.
                for job in jobs:
                    job.finish(None)
                return
        if jobs and _pool:
            _jobs.update({job.symbol: job for job in jobs})
            _pool.waiting += jobs
            _pool.wake()


def _claim(symbol: str) -> bool:
    """False if another process is compiling the kernel, or has just finished it."""
    if store.claim(symbol) and store.read(symbol) is None:
        return True
    store.release(symbol)
    return False


def result(symbol: str) -> bytes | None:
    """Waits for a submitted kernel's code. None if it was not submitted, or the workers failed."""
    if (job := _jobs.get(symbol)) is None:
        return None
    try:
        wait_for(job.is_done)
        return job.code
    except KeyboardInterrupt:
        stop()
        raise
    finally:
        _jobs.pop(symbol, None)


def stop() -> None:
    """Ends the workers now."""
    with _lock:
        _jobs.clear()  # The next attempt must not wait for workers that are ending.
        if _pool:
            _pool.is_open = False
            _pool.wake()


def _forget() -> None:
    """The workers and the thread that serves them stay with the parent."""
    global _lock, _pool
    if _pool:
        _pool.close_files()
    _lock, _pool = threading.RLock(), None
    _jobs.clear()


after_fork(_forget)
