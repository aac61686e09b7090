"""`start="background"`: a session answers on ORT's CPU provider until nxrt's is ready.

The caller's `InferenceSession` stays the same object. A `Switch` takes the place of its native
session, and passes each call on to whichever is current, so a run is wholly on one or the other:

    caller:   load on ORT, first run, run, run, run, run, ...   | run on nxrt, ...
    thread:                          load on nxrt, trial run, switch
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from nxrt import custom_ops
from nxrt.abi.backend import CUDA_EP_NAME, METADATA_PREFIX
from nxrt.epcontext.files import files_of
from nxrt.errors import NxrtError
from nxrt.jit.exclusive import exclusive
from nxrt.system.forks import RunLock, delaying_forks
from nxrt.system.threads import Background, wait_for

AS_ON_ORT = {"replacements": "ignore"}
"""Provider options for the second session: a kernel that is defined meanwhile must not reach it."""

_AFTER_LOAD_SECONDS, _AFTER_FIRST_RUN_SECONDS = 1.0, 0.2
"""How long the work is held back: for a first run to come, and for the next model's."""
_POLL_SECONDS = 0.02
_TAIL_BYTES = 1 << 16
_CONDUIT = "_pybind11_conduit_v1_"
"""The method by which pybind11 asks a foreign object for its C++ pointer."""
_DESCRIPTIONS = (
    *("_inputs_meta", "_outputs_meta", "_overridable_initializers", "_model_meta"),
    *("_input_meminfos", "_output_meminfos", "_input_epdevices", "_profiling_start_time_ns"),
    *("_sess_options", "_sess_options_initial", "_provider_options", "_providers"),
)
"""What an `InferenceSession` copies from its native session. Most of them keep that alive."""

_building = RunLock()
"""One model at a time: threads that plan at once only share the GIL."""
_holders: dict[object, int] = {}
"""The loads and first runs under way, each with the id of its process."""
_held_until = 0.0
_is_exiting = False


def is_possible(source: str | bytes, options: Any, given: Mapping[str, str], ep_name: str) -> bool:
    """Whether ORT's CPU provider could stand in for nxrt, as far as is known before a load."""
    from onnxruntime.capi import _pybind_state

    tail = _tail(source)
    replaces = any(domain in custom_ops.ORT_DOMAINS for domain, _ in custom_ops.defined())
    return not (
        (replaces and given.get("replacements") != "ignore")
        or (options is not None and options.enable_profiling)  # A trace is of one native session.
        or any((METADATA_PREFIX + name).encode() in tail for name in (ep_name, CUDA_EP_NAME))
        or not hasattr(_pybind_state.InferenceSession, _CONDUIT)
    )


def _tail(source: str | bytes) -> bytes:
    """The end of the model, where its metadata says whether it is a compiled one."""
    if isinstance(source, bytes):
        return source[-_TAIL_BYTES:]
    with contextlib.suppress(OSError, ValueError), open(source, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return file.read()
    return b""


@contextlib.contextmanager
def _holding_back(then_seconds: float) -> Iterator[None]:
    """No background work begins meanwhile, or for so many seconds after."""
    global _held_until
    _holders[token := object()] = os.getpid()
    try:
        yield
    finally:
        _held_until = time.monotonic() + then_seconds
        del _holders[token]


def _is_held_back() -> bool:
    return time.monotonic() < _held_until or os.getpid() in [*_holders.values()]


class Job:
    """The making of a model's second session. It holds no reference to the first."""

    def __init__(
        self, source: str | bytes, create: Callable[[], Any], failed: Callable[[str], None]
    ) -> None:
        """`create` gives an `InferenceSession` on nxrt. `failed` is told why there is none."""
        self._create, self.failed = create, failed
        self._path = source if isinstance(source, str) else None
        self._began, self._version = time.time_ns(), self._path and _version_of(self._path)

    def start_after(self, load_on_ort: Callable[[], Any]) -> Any:
        """Gives the session that `load_on_ort` gives, now with a switch. None if that fails."""
        try:
            with _holding_back(_AFTER_LOAD_SECONDS):
                session = load_on_ort()
        except Exception:
            return None  # The model may need nxrt. If it is at fault, the next load says so.
        session._sess = Switch(session, self)
        return session

    def load(self) -> Any:
        """The session on nxrt, if that is of the same model as the first."""
        if self._path is None:
            return self._create()
        self._check_file(self._path)
        ready = self._create()
        self._check_file(self._path)
        stamps = (os.stat(x).st_ctime_ns for x in files_of(self._path)[1:] if os.path.exists(x))
        if any(self._began < stamp <= time.time_ns() for stamp in stamps):
            raise NxrtError("its external data was changed before nxrt had read it")
        return ready

    def _check_file(self, path: str) -> None:
        if _version_of(path) != self._version:
            raise NxrtError("its file was changed or deleted before nxrt had read it")


def _version_of(path: str) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_ino, status.st_size
    return None


class Switch:
    """Stands for a native session: ORT's at first, and nxrt's once that is ready."""

    def __init__(self, session: Any, job: Job) -> None:
        self.native, self._session = session._sess, weakref.ref(session)
        self._job: Job | None = job
        self._kept: set[Any] = set()
        """Native sessions that a binding or a pending run points to, without owning them."""
        self._trial: tuple[Any, dict[str, Any]] | None = None
        """The output names and inputs of the first run."""
        self._has_run = False
        self._launching, self._process = RunLock(), 0
        self._launch()

    def __getattr__(self, name: str) -> Any:
        native = object.__getattribute__(self, "native")
        if name in (_CONDUIT, "run_async"):
            self._kept.add(native)
        if name.startswith("run") and self._job:
            return functools.partial(self._run_on_ort, getattr(native, name))
        return getattr(native, name)

    def run(self, names: Any, feeds: Any, options: Any) -> Any:
        if self._job is None:
            return self.native.run(names, feeds, options)
        outputs = self._run_on_ort(self.native.run, names, feeds, options)
        is_wanted = self._job and self._trial is None and options is None
        if is_wanted and all(isinstance(x, np.ndarray) for x in feeds.values()):
            self._trial = [*names], {name: x.copy() for name, x in feeds.items()}
        return outputs

    def _run_on_ort(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._launch()
        if self._has_run:
            return method(*arguments)
        with _holding_back(_AFTER_FIRST_RUN_SECONDS):
            self._has_run = True
            return method(*arguments)

    def wait(self, timeout: float | None) -> None:
        if self._job and not _is_exiting:
            self._launch()
            self._is_awaited.set()
            wait_for(self._is_over, timeout)

    def _launch(self) -> None:
        """Starts this process's thread, unless it has one. A forked child has lost its parent's."""
        if self._process == os.getpid():
            return
        with self._launching.lock:
            if self._process != os.getpid() and (job := self._job):
                if self._process:
                    self._kept.add(self.native)  # Freeing it would join threads that are gone.
                self._is_awaited, self._is_over = threading.Event(), threading.Event()
                arguments = weakref.ref(self), job, self._is_awaited, self._is_over
                try:
                    Background(target=_work, args=arguments, name="nxrt").start()
                except RuntimeError as error:  # No thread is left, or Python is exiting.
                    self._job = None
                    self._is_over.set()
                    job.failed(str(error))
                self._process = os.getpid()

    def _move_to(self, ready: Any) -> None:
        # A run that has begun holds the old native session until it ends.
        self.native = ready._sess
        session = self._session()
        if session is not None and session._sess is self:  # Not so after `set_providers`.
            vars(session).update({x: vars(ready)[x] for x in _DESCRIPTIONS if x in vars(ready)})


def _work(
    switch: Callable[[], Switch | None], job: Job, is_awaited: Any, is_over: threading.Event
) -> None:
    while switch() and _is_held_back() and not (_is_exiting or is_awaited.wait(_POLL_SECONDS)):
        pass
    # A child thus inherits a job that has not begun, or one that is over.
    with _building.lock, delaying_forks():
        try:
            if switch() and not _is_exiting:
                _prepare(switch, job)
        except Exception as error:
            job.failed(str(error))
        finally:
            if found := switch():
                found._job = found._trial = None
            del found
            is_over.set()


def _prepare(switch: Callable[[], Switch | None], job: Job) -> None:
    ready = job.load()
    if trial := getattr(switch(), "_trial", None):
        # It builds any variant that such inputs need, so that no request has to.
        ready._sess.run(*trial, None)
    if found := switch():
        found._move_to(ready)


def wait(session: Any, timeout: float | None) -> None:
    if isinstance(switch := session._sess, Switch):
        switch.wait(timeout)


@atexit.register
def _stop() -> None:
    """Exit frees what ORT and LLVM work with, so no thread may be left inside either."""
    global _is_exiting
    _is_exiting = True
    threads = [each for each in threading.enumerate() if isinstance(each, Background)]
    for thread in threads:
        thread.is_stopping = True
    if _building.lock.locked():
        while _building.lock.locked() and not any(each.is_outside_ort for each in threads):
            time.sleep(0.002)
        with exclusive():
            pass
