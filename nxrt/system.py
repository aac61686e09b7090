"""Every call to the operating system that would differ on Windows or macOS.

A port changes this module. Importing it works on any system, so that the refusal is a clear one.
"""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import functools
import mmap
import os
import platform
import signal
import stat
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

import platformdirs

from nxrt.errors import NxrtError

if TYPE_CHECKING:
    from subprocess import Popen

if sys.platform != "win32":
    import fcntl

_IS_LINUX, _IS_WINDOWS = sys.platform == "linux", sys.platform == "win32"
_libc: Any = ctypes.CDLL(None, use_errno=True) if _IS_LINUX else None
_libc_with_gil: Any = ctypes.PyDLL(None) if _IS_LINUX else None

# The platform and the CPU

X86_TRIPLE, ARM_TRIPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_CPU_FOLDER = Path("/sys/devices/system/cpu")
_AT_HWCAP, _HWCAP_DOTPROD = 16, 1 << 20


def host() -> tuple[str, str]:
    """The system and the architecture, such as ("linux", "x86_64")."""
    return sys.platform, platform.machine()


def unsupported() -> NxrtError:
    return NxrtError(
        "nxrt runs on 64-bit Linux (x86_64, aarch64), "
        f"and this is {sys.maxsize.bit_length() + 1}-bit {sys.platform} ({platform.machine()})"
    )


def require_linux() -> None:
    """Refuses other systems: kernels use Linux's calling convention and C library."""
    if sys.platform != "linux":
        raise unsupported()


@functools.cache
def physical_cores() -> int:
    """Counts the whole machine's cores: ORT pins a thread to each, whatever the affinity."""
    siblings = _CPU_FOLDER.glob("cpu[0-9]*/topology/thread_siblings_list")
    return len({each.read_text() for each in siblings}) or os.cpu_count() or 1


def arm_features() -> set[str] | None:
    """An Arm CPU's extensions, of which LLVM reports only some. None on another architecture."""
    if platform.machine() != "aarch64":
        return None
    return {"neon", "dotprod"} if _libc.getauxval(_AT_HWCAP) & _HWCAP_DOTPROD else {"neon"}


_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY = Path("/proc/meminfo")


def _cgroup_numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in those files, for each control group that this process is in and has them."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            group = Path(place.lstrip("/"))
            # A container sees its own group at the root.
            for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
                    yield [int(x) for name in files for x in (folder / name).read_text().split()]


def usable_cpus() -> int:
    """How many CPUs this process may keep busy, by its affinity and its container's quota."""
    quotas = (
        *_cgroup_numbers("cpu", "cpu.max"),
        *_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    shares = (-(-quota // period) for quota, period in quotas if quota > 0)
    return min([len(os.sched_getaffinity(0)), *shares])


def spare_bytes() -> int:
    """The memory that the machine and the container can still give."""
    limits = (
        *_cgroup_numbers("memory", "memory.max", "memory.current"),
        *_cgroup_numbers("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    )
    free = sys.maxsize
    with contextlib.suppress(OSError, IndexError):
        free = int(_MEMORY.read_text().partition("MemAvailable:")[2].split()[0]) << 10
    return max(min([free, *(limit - used for limit, used in limits)]), 0)


# Files and permissions

DRAFT_SUFFIX = ".tmp"
PATH_TYPE: Any = ctypes.c_wchar_p if _IS_WINDOWS else ctypes.c_char_p
PATH_ENCODING = "utf-16-le" if _IS_WINDOWS else "utf-8"
"""The type and the encoding of a path in ORT's C API."""


def cache_folder() -> Path:
    """The user's cache folder, created with mode 0700. `NXRT_CACHE_DIR` overrides its place.

    Raises OSError if it cannot be created, or if other users could plant code in it.
    """
    folder = Path(os.path.realpath(os.environ.get("NXRT_CACHE_DIR") or _default_cache_folder()))
    make_private_folder(folder)
    # Windows has no such modes, and keeps a user's application data private.
    if not _IS_WINDOWS and _others_can_write(folder.stat()):
        raise PermissionError(f"other users can write to the cache folder {folder}")
    return folder


def _default_cache_folder() -> str:
    return platformdirs.user_cache_dir("nxrt")


def config_folder() -> Path:
    """The user's configuration folder, which may not exist. `NXRT_CONFIG_DIR` overrides it."""
    if chosen := os.environ.get("NXRT_CONFIG_DIR"):
        return Path(chosen)
    folder = platformdirs.user_config_path("nxrt")
    if not folder.is_absolute():  # The working folder may hold a stranger's files.
        raise FileNotFoundError(f"the configuration folder {folder} is no absolute path")
    return folder


def make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


class Draft:
    """A file that is written beside `path` and then renamed, so that no reader sees a part."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._draft = path.with_name(f".nxrt-{os.urandom(8).hex()}{DRAFT_SUFFIX}")

    @contextlib.contextmanager
    def open(self, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
        """`durable` waits until the content is on the disk. A failure discards the draft."""
        try:
            with open(self._draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            self.discard()
            raise

    def commit(self, overwrite: bool = True) -> None:
        """It may be repeated. Processes that have an older file mapped keep its pages."""
        if overwrite and self._draft.exists():
            self._draft.replace(self._path)
        elif not overwrite:
            with contextlib.suppress(FileExistsError):
                os.link(self._draft, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._draft.unlink()


def write_atomically(path: Path, content: bytes, mode: int = 0o600, once: bool = False) -> None:
    """With `once`, the file is durable, and the first of several writers wins."""
    draft = Draft(path)
    try:
        with draft.open(mode, durable=once) as file:
            file.write(content)
        draft.commit(overwrite=not once)
    finally:
        draft.discard()


class NameLocks:
    """Locks between processes, each on a byte of an empty file. They end with their process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._files: dict[Path, int] = {}
        self._held: dict[str, Path] = {}

    def acquire(self, path: Path, name: str) -> bool:
        """Does not wait. The threads of a process share its locks."""
        with self._lock:
            try:
                if path not in self._files:
                    self._files[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                self._set(path, name, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._held[name] = path
            except BlockingIOError:
                return False
            finally:
                self._close_unused()
            return True

    def release(self, name: str) -> None:
        with self._lock:
            if path := self._held.pop(name, None):
                with contextlib.suppress(OSError):
                    self._set(path, name, fcntl.LOCK_UN)
                self._close_unused()

    def _set(self, path: Path, name: str, state: int) -> None:
        fcntl.lockf(self._files[path], state, 1, zlib.crc32(name.encode()))

    def _close_unused(self) -> None:
        """Closing any descriptor of a file would end all of this process's locks on it."""
        for path in self._files.keys() - self._held.values():
            os.close(self._files.pop(path))

    def forget(self) -> None:
        """For the child of a fork, which inherits no lock."""
        self._lock, self._held = threading.RLock(), {}
        self._close_unused()


def map_file(path: str | Path) -> mmap.mmap | bytes:
    """Maps a file read-only and shared, so that worker processes share its pages."""
    with open(path, "rb") as file:
        is_empty = os.fstat(file.fileno()).st_size == 0
        return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def others_have_access(status: os.stat_result) -> bool:
    return bool(status.st_mode & 0o077) or status.st_uid not in (os.geteuid(), 0)


def _others_can_write(status: os.stat_result) -> bool:
    # With a umask of 002, folders are writable by a group that holds their owner alone.
    shared_group = status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid()
    foreign_owner = status.st_uid not in (os.geteuid(), 0)
    return bool(status.st_mode & stat.S_IWOTH or shared_group or foreign_owner)


# Shared libraries

LIBRARY_SUFFIX = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
CUDA_DRIVER = "libcuda.so.1"


def narrow_path(path: str) -> str:
    """A path that ORT can load: on Windows, it fails on characters outside the code page."""
    if sys.platform == "win32" and not path.isascii():
        short = ctypes.create_unicode_buffer(1 << 15)
        if ctypes.windll.kernel32.GetShortPathNameW(path, short, len(short)):
            return short.value
    return path


def file_in_memory(image: bytes) -> str:
    """A path from which this process can load `image` as a library, though no disk holds it."""
    if not _IS_LINUX:
        raise OSError("this system loads libraries only from a disk")
    descriptor = os.memfd_create("libnxrt.so")
    os.write(descriptor, image)
    return f"/proc/self/fd/{descriptor}"


def close_library(library: ctypes.CDLL) -> None:
    _ctypes.dlclose(library._handle)


# What native code calls. The executor finds POSIX's functions by `function_address`, and the
# linker resolves the names below. A port supplies functions with the same signatures.

MALLOC, FREE = "malloc", "free"
GET_THREAD_VALUE, SET_THREAD_VALUE = "pthread_getspecific", "pthread_setspecific"
PAGE_BYTES, HUGE_PAGE_BYTES = mmap.PAGESIZE, 2 << 20
NO_ACCESS = 0
if sys.platform == "linux":
    READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
    PRIVATE_PAGES = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    USE_HUGE_PAGES = mmap.MADV_HUGEPAGE
    MONOTONIC_CLOCK = time.CLOCK_MONOTONIC


def function_address(name: str) -> int:
    return ctypes.cast(_libc[name], ctypes.c_void_p).value or 0


def create_thread_key() -> ctypes.c_int64:
    """A key for thread-local storage. A thread's value is passed to `free` when it exits."""
    key = ctypes.c_int64()
    if _libc.pthread_key_create(ctypes.byref(key), _libc.free):
        raise NxrtError("this process has no key left for thread-specific data")
    return key


# Memory


def map_huge_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=PRIVATE_PAGES)
    with contextlib.suppress(OSError):  # The kernel may lack transparent huge pages.
        pages.madvise(USE_HUGE_PAGES)
    return pages


def reserve_addresses(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, prot=NO_ACCESS)


def unmap(address: int, size: int) -> None:
    _libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))


def trim_heap() -> None:
    """Returns freed pages, which glibc would keep resident. Other C libraries cannot."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def heap_block(address: int) -> bytes:
    """A copy of the block that `malloc` or `new` returned. Empty where its size is unknown."""
    if not _IS_LINUX:
        return b""
    usable_size = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc_usable_size", _libc))
    return ctypes.string_at(address, usable_size(address))


def peek(address: int, size: int) -> bytes:
    """Reads a few bytes from an address that may be invalid. Empty if it is."""
    reader, writer = os.pipe()
    try:
        # The system reads them for us, and answers a bad address with an error and no crash.
        count = os.write(writer, (ctypes.c_char * size).from_address(address))
        return os.read(reader, size) if count == size else b""
    except OSError:
        return b""
    finally:
        os.close(reader)
        os.close(writer)


def resident_bytes(peak: bool = False) -> int:
    """This process's resident memory: now, or at its most since `reset_peak`."""
    key = "\nVmHWM:" if peak else "\nVmRSS:"
    return int(Path("/proc/self/status").read_text().partition(key)[2].split()[0]) * 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


# Forks. A child must inherit no work that is half done, and no lock that nobody will free.
# Each thread holds a lock of its own while it works, and a fork first takes them all.

_registry = threading.RLock()
_own = threading.local()
_thread_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_taken: list[Any] = []
_renewed: weakref.WeakSet[RunLock] = weakref.WeakSet()


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Meanwhile, any other thread's fork waits. Threads do not wait for each other."""
    if getattr(_own, "is_inside", False):
        yield
        return
    if not hasattr(_own, "lock"):
        with _registry:
            _thread_locks.add(lock := threading.RLock())
            _own.lock = lock
    try:
        with _own.lock:
            _own.is_inside = True
            yield
    finally:
        _own.is_inside = False
        # Let a fork that has waited go first: back in ORT, this thread takes locks of ORT's.
        with _registry:
            pass


class RunLock:
    """A lock for work that is too long to delay a fork. The child gets a new, free `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        with delaying_forks():
            _renewed.add(self)


def _before_fork() -> None:
    _registry.acquire()
    for lock in list(_thread_locks):
        lock.acquire()
        _taken.append(lock)


def _after_fork() -> None:
    while _taken:
        _taken.pop().release()
    _registry.release()


def _in_child() -> None:
    _after_fork()
    for each in _renewed:
        each.lock = threading.Lock()


def after_fork(function: Callable[[], None]) -> None:
    """Has the child of each later fork call `function`."""
    if not _IS_WINDOWS:
        os.register_at_fork(after_in_child=function)


if not _IS_WINDOWS:
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

# Threads and signals

_FE_DFL_ENV = ctypes.c_void_p(-1)
_Record = ctypes.c_size_t * 8
"""Room for a `fenv_t`, or for a cleanup handler's record."""


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For planning and compiling: delays forks, and sets IEEE 754's default arithmetic.

    `session.set_denormal_as_zero`, or any library, may have left the thread flushing denormals or
    rounding another way. That would change the constants in code that the cache keeps.
    """
    with delaying_forks(), _stopping_points():
        if not _IS_LINUX:
            yield
            return
        _libc_with_gil.fegetenv(saved := _Record())
        try:
            _libc_with_gil.fesetenv(_FE_DFL_ENV)
            yield
        finally:
            _libc_with_gil.fesetenv(saved)


class Background(threading.Thread):
    """A daemon thread that exit can stop for good, wherever it enters or leaves `undisturbed`."""

    is_stopping = False
    _depth, _is_stopped = 0, False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(daemon=True, **arguments)

    def run(self) -> None:
        _own.background = self
        super().run()

    @property
    def is_outside_ort(self) -> bool:
        """Once `is_stopping` is set, a thread for which this holds never returns to ORT."""
        return self._depth > 0 or self._is_stopped

    def step(self, deeper: int) -> None:
        self._depth += deeper
        if self.is_stopping:
            self._is_stopped = True
            _own.lock.release()  # A later exit handler may fork.
            threading.Event().wait()


def is_in_background() -> bool:
    return hasattr(_own, "background")


@contextlib.contextmanager
def _stopping_points() -> Iterator[None]:
    if (thread := getattr(_own, "background", None)) is None:
        yield
        return
    thread.step(1)
    try:
        yield
    finally:
        thread.step(-1)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends, and a second one at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and _is_main_thread()):
        yield
        return
    deferred = []

    def defer(*arguments: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        deferred.append(arguments)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in deferred:
            handler(*arguments)


def _has_cleanup_handlers(libc: Any) -> bool:
    """Whether `_pthread_cleanup_push` exists, and keeps the handler in a record of four words."""
    if not (hasattr(libc, "_pthread_cleanup_push") and hasattr(libc, "_pthread_cleanup_pop")):
        return False
    record = _Record()
    try:
        libc._pthread_cleanup_push(record, _libc.pause, None)
        return record[0] == function_address("pause") and not any(record[4:])
    finally:
        libc._pthread_cleanup_pop(record, 0)


_parks_threads = sys.version_info < (3, 14) and _has_cleanup_handlers(_libc_with_gil)


def call_parking_at_exit(function: Callable[..., object], arguments: tuple[int, ...]) -> object:
    """Calls `function`. If Python exits meanwhile, this daemon thread sleeps instead of ending.

    Before 3.14, Python ends such a thread with `pthread_exit`, whose unwinding of ORT's C++ frames
    aborts the process. glibc first runs any cleanup handler whose record is not on the stack.
    """
    if not _parks_threads or _is_main_thread():
        return function(*arguments)
    record = _Record()
    try:
        _libc_with_gil._pthread_cleanup_push(record, _libc.pause, None)
        return function(*arguments)
    finally:
        _libc_with_gil._pthread_cleanup_pop(record, 0)


# Other processes

_PR_SET_PDEATHSIG = 1


def replace_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Runs `command` in place of this process, with the signals that Python ignores restored."""
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def become_worker(parent: int | None = None) -> None:
    """This process is to ignore Ctrl-C, which its parent gets too, and to die with that parent."""
    # A stopped process notices no closed pipe and handles no signal: only SIGKILL ends it.
    if _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if parent not in (None, os.getppid()):  # It died before that.
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def fork_workers(count: int) -> int:
    """Makes `count` workers of this one, which has no other thread. Each gets its own number."""
    parent = os.getpid()
    for number in range(1, count):
        if not os.fork():
            become_worker(parent)
            return number
    return 0


def suspend(child: Popen[bytes]) -> None:
    # Polls, since job control may resume the whole process group before a wait sees the stop.
    while child.poll() is None:
        os.kill(child.pid, signal.SIGSTOP)
        if os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return
        time.sleep(0.0005)


def resume(child: Popen[bytes]) -> None:
    child.send_signal(signal.SIGCONT)


def describe_exit(code: int) -> str:
    if code < 0:
        return f"killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"
