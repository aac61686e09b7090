"""Registers nxrt with ONNX Runtime, and creates sessions that run on it."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from nxrt import custom_ops
from nxrt._version import VERSION
from nxrt.abi import api, backend
from nxrt.abi.backend import Backend
from nxrt.abi.generated import API_VERSION
from nxrt.abi.profiler import Trace
from nxrt.ep import background, bodies, settings
from nxrt.ep.ort_options import config_entry, copy_options
from nxrt.ep.provider import Device, Provider
from nxrt.epcontext.compatibility import code_digest, judge
from nxrt.epcontext.files import files_of, spare
from nxrt.errors import NxrtError
from nxrt.options import (
    DISABLE_FALLBACK_KEY,
    OptionError,
    as_text,
    check_session_options,
    starts_in_background,
)
from nxrt.system.forks import delaying_forks
from nxrt.system.machine import is_untried, require_supported
from nxrt.system.paths import reachable

if TYPE_CHECKING:
    import onnx
    import onnxruntime as ort

    from nxrt.abi.factory import Library
    from nxrt.abi.private import OptionsEditor

_EP_NAME = backend.EP_NAME
_CPU_EP_NAME = "CPUExecutionProvider"
_EP_NAMES_BY_DEVICE = {"cpu": _EP_NAME, "cuda": backend.CUDA_EP_NAME}
_DECLINES_SHOWN = 20
_COMPLAINTS = (
    "fallback to CPU EP has been explicitly disabled",
    "Unable to compile any nodes",
    "Could not find an implementation for",
    "Provider type for",
)
_UNKNOWN_OP = "is not a registered function/op"

_lock = threading.RLock()
_library: Library | None = None
_is_registered = False
_new_providers: ContextVar[list[Any]] = ContextVar("new_providers")
"""Collects the providers that ORT creates during a call of `session`."""
_interceptor: ContextVar[Callable[[Any], Any] | None] = ContextVar("interceptor", default=None)


def get_ep_name() -> str:
    """The name by which ORT knows the provider."""
    return _EP_NAME


def get_ep_names() -> list[str]:
    """The names of all the providers in the library."""
    return list(_EP_NAMES_BY_DEVICE.values())


def get_library_path() -> str:
    """The path to give to `ort.register_execution_provider_library`, in this process."""
    return _get_library().path


def require_usable() -> None:
    """To be called before any of nxrt's native code is loaded."""
    require_supported()
    if is_untried():
        from nxrt.ep import gate  # Other systems start without its imports.

        gate.require_self_test()


def _get_library() -> Library:
    global _library
    require_usable()
    with delaying_forks(), _lock:
        if _library is None:
            # A session that starts in the background gives its first result without these.
            from nxrt.abi.factory import Library
            from nxrt.abi.gpu.backend import GpuBackend
            from nxrt.runtime import cuda

            _library = Library(
                [
                    Backend(
                        _EP_NAME,
                        "nxrt",
                        VERSION,
                        _create_provider,
                        trace_provider=_trace_provider,
                        judge=lambda info: judge(info, gpus=()).verdict,
                    ),
                    GpuBackend(
                        cuda.EP_NAME,
                        "nxrt",
                        VERSION,
                        _create_provider,
                        trace_provider=_trace_provider,
                        judge=lambda x: judge(x).verdict if ";gpu=" in x else "not_applicable",
                        find_gpus=cuda.devices,
                    ),
                ]
            )
        return _library


def register() -> None:
    """Makes nxrt available to ORT. Does nothing if it is available already."""
    global _is_registered
    import onnxruntime as ort

    _require_recent_ort()
    with delaying_forks(), _lock:
        if not _devices(_EP_NAME):
            # Set first: Ctrl-C can be raised after a registration that succeeded.
            _is_registered = True
            ort.register_execution_provider_library(_EP_NAME, get_library_path())


def unregister() -> None:
    """Undoes `register`. Sessions that exist keep working."""
    global _is_registered
    import onnxruntime as ort

    with delaying_forks(), _lock:
        if _is_registered and _devices(_EP_NAME):
            ort.unregister_execution_provider_library(_EP_NAME)
        _is_registered = False


def session(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    sess_options: ort.SessionOptions | None = None,
    *,
    device: str = "cpu",
    strict: bool = False,
    start: str = "blocking",
    **provider_options: object,
) -> ort.InferenceSession:
    """Creates a plain `ort.InferenceSession` that runs on nxrt.

    ORT's CPU provider runs the nodes that nxrt declines. With `strict`, such a node is an error
    that gives the reason. `sess_options` is copied, without any providers that were added to it.
    The CPU provider is not registered, so other sessions do not see it.

    With `start="background"`, the session answers on ORT's CPU provider at once, and moves to nxrt
    between two runs, when that is ready. See `wait`.
    """
    given = {name: as_text(value) for name, value in provider_options.items()}
    ep_name = provider_for(device, given)
    create = _create_in_background if starts_in_background(start) else _create_session
    source = path_or_bytes(model)
    _require_recent_ort()
    require_supported()
    with delaying_forks(), explaining_declines():
        if "device_id" in given:
            _choose_gpu(given["device_id"])  # In the background, its error would be a warning.
        return create(source, sess_options, ep_name, strict, given)


def provider_for(device: str, given: Mapping[str, str]) -> str:
    """The name of a device's provider. Raises `OptionError` unless it takes these options."""
    if device not in _EP_NAMES_BY_DEVICE:
        valid = ", ".join(_EP_NAMES_BY_DEVICE)
        raise OptionError(f"unknown device {device!r}; valid devices: {valid}")
    check_session_options({**given, "device": device})
    return _EP_NAMES_BY_DEVICE[device]


def wait(session: ort.InferenceSession, timeout: float | None = None) -> bool:
    """Blocks until a session of `start="background"` has moved to nxrt, or has failed to.

    Tells whether the session is on nxrt. It returns at once for any other session, and after
    `timeout` seconds at the latest.
    """
    if not hasattr(session, "_sess"):
        raise TypeError(f"nxrt.wait takes an InferenceSession, not {type(session).__name__}")
    background.wait(session, timeout)
    return not set(get_ep_names()).isdisjoint(session.get_providers())


def reference_session(source: str | bytes, options: ort.SessionOptions) -> ort.InferenceSession:
    """ORT's CPU provider. nxrt runs only the user-defined ops that ORT has no kernel for."""
    import onnxruntime as ort

    try:
        return ort.InferenceSession(source, options, [_CPU_EP_NAME])
    except Exception as error:
        if _UNKNOWN_OP not in str(error) or not custom_ops.new_schemas():
            raise
    return session(source, options, include_ops=",", replacements="ignore")


@contextmanager
def new_providers() -> Iterator[list[Any]]:
    """Gives a list that gains each provider that ORT creates meanwhile, and is emptied after."""
    providers: list[Any] = []
    token = _new_providers.set(providers)
    try:
        yield providers
    finally:
        _new_providers.reset(token)
        providers.clear()


@contextmanager
def explaining_declines() -> Iterator[None]:
    """Adds nxrt's reasons to ORT's complaint that nodes were left to it."""
    with new_providers() as providers:
        try:
            yield
        except Exception as error:
            if providers and any(complaint in str(error) for complaint in _COMPLAINTS):
                raise type(error)(f"{error}\n{_list_declines(providers[-1].declined)}") from None
            raise


@contextmanager
def options_editor() -> Iterator[OptionsEditor]:
    """The editor of `SessionOptions`, for one thread at a time."""
    _require_recent_ort()
    library = _get_library()  # Outside the lock, which a session that starts on ORT needs too.
    with delaying_forks(), _lock:
        yield library.editor


@contextmanager
def intercepted(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Meanwhile, ORT talks to `wrap(provider)` in place of each new provider."""
    token = _interceptor.set(wrap)
    try:
        yield
    finally:
        _interceptor.reset(token)


def _open_device(config: Mapping[str, str]) -> Device:
    """Imported only now: the CPU's loads llvmlite, and the GPU's the whole compiler."""
    if config[backend.NAME_KEY] == backend.CUDA_EP_NAME:
        from nxrt.ep.cuda.device import CudaDevice

        return CudaDevice(config)
    from nxrt.ep.cpu import CpuDevice

    return CpuDevice(config)


def _create_provider(config: Mapping[str, str], log: Callable[[str], None]) -> backend.Provider:
    provider = Provider(_open_device(config), config, log)
    _new_providers.get([]).append(provider)
    wrap = _interceptor.get()
    provider.may_warm_up = wrap is None
    return wrap(provider) if wrap else provider


def _trace_provider(provider: backend.Provider, trace: Trace) -> backend.Provider:
    from nxrt.ep.profiling import TracingProvider, report_to

    if _interceptor.get():
        return provider
    return TracingProvider(provider, functools.partial(report_to, trace))


def _create_session(
    source: str | bytes,
    sess_options: ort.SessionOptions | None,
    ep_name: str,
    strict: bool,
    provider_options: dict[str, str],
) -> ort.InferenceSession:
    options = _own_options(source, sess_options)
    add_providers(options, provider_options, strict, ep_name)
    with importing_meanwhile():
        return _open(source, options, sess_options)


def _create_in_background(
    source: str | bytes,
    sess_options: ort.SessionOptions | None,
    ep_name: str,
    strict: bool,
    provider_options: dict[str, str],
) -> ort.InferenceSession:
    if not can_start_on_ort(source, sess_options, provider_options):
        return _create_session(source, sess_options, ep_name, strict, provider_options)
    # The process may change its folder, and the caller its options, before the second load.
    path = os.path.abspath(source) if isinstance(source, str) else source
    options = _own_options(source, sess_options)

    def load_on_ort() -> ort.InferenceSession:
        copy = copy_options(options, source)
        copy.add_provider_for_devices(_devices(_CPU_EP_NAME)[:1], {})
        try:
            return _open_once(source, copy, sess_options)  # `_open` would get nxrt ready first.
        except Exception as error:
            if _UNKNOWN_OP not in str(error):
                raise
        return _open(source, copy, sess_options)

    def load_on_nxrt(source: str | bytes, given: Mapping[str, str]) -> ort.InferenceSession:
        with explaining_declines():
            add_providers(options, given, strict, ep_name)
            return _open(source, options, sess_options)

    def warn(cause: str) -> None:
        name = path if isinstance(path, str) else "a model"
        logging.getLogger("nxrt").warning("nxrt leaves %s to ORT: %s", name, cause)

    later = functools.partial(load_on_nxrt, path, provider_options | background.AS_ON_ORT)
    started = background.Job(path, later, warn).start_after(load_on_ort)
    return started or load_on_nxrt(source, provider_options)


def can_start_on_ort(
    source: str | bytes, options: ort.SessionOptions | None, given: Mapping[str, str]
) -> bool:
    """Whether `start="background"` applies. If not, creating the session waits for nxrt."""
    keys = DISABLE_FALLBACK_KEY, "ep.context_enable"
    if options is not None and any(config_entry(options, key) == "1" for key in keys):
        return False
    return background.is_possible(source, options, given, _EP_NAME)


def _own_options(source: str | bytes, sess_options: ort.SessionOptions | None) -> Any:
    """A copy of the caller's options, less those with which ORT accepts no fused node."""
    import onnxruntime as ort

    options = ort.SessionOptions() if sess_options is None else copy_options(sess_options, source)
    if options.optimized_model_filepath:
        _save_optimized(source, copy_options(options, source), sess_options)
        options.optimized_model_filepath = ""
    if config_entry(options, settings.MAX_SHAPES_KEY):
        # A hint for planning GPU memory, with which ORT accepts no fused node.
        options.add_session_config_entry(settings.MAX_SHAPES_KEY, "")
    return options


def add_providers(
    options: ort.SessionOptions, given: Mapping[str, str], strict: bool, ep_name: str = _EP_NAME
) -> None:
    """Adds one of nxrt's providers and then, unless that is to run every node, ORT's."""
    _require_recent_ort()
    fallback = _devices(_CPU_EP_NAME)[:1]
    if ep_name == _EP_NAME:
        with options_editor() as editor:
            editor.add_provider(options, given)
    else:
        # The device brings its own device_id, and ORT warns about a second.
        others = dict(given)
        options.add_provider_for_devices([_choose_gpu(others.pop("device_id", None))], others)
    if config_entry(options, DISABLE_FALLBACK_KEY) == "1":
        return
    if strict:
        options.add_session_config_entry(DISABLE_FALLBACK_KEY, "1")
    else:
        # ORT warns about every mixed graph unless its CPU provider was asked for.
        options.add_provider_for_devices(fallback, {})


def _open(
    source: str | bytes, copy: ort.SessionOptions, original: ort.SessionOptions | None
) -> ort.InferenceSession:
    return with_remedies(lambda: _open_once(source, copy, original), copy, original)


def _open_once(
    source: str | bytes, copy: ort.SessionOptions, original: ort.SessionOptions | None
) -> ort.InferenceSession:
    # Not `ort.InferenceSession`, which a user may have replaced with a call of `session`.
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    made = InferenceSession(source, copy, enable_fallback=0)
    # They may be all that keeps the tensors of `add_initializer` alive.
    made._nxrt_given_options = original
    return made


def with_remedies(
    create: Callable[[], Any], copy: ort.SessionOptions, original: ort.SessionOptions | None
) -> Any:
    """Calls `create`, and again after each failure that a change to `copy` can cure."""

    def copy_custom_ops() -> bool:
        """The ops of `register_custom_ops_library` are the one thing that the copy lacks."""
        with options_editor() as editor:
            return original is not None and editor.copy_custom_ops(original, copy)

    def let_bodies_wait() -> bool:
        copy.add_session_config_entry(bodies.WAIT_KEY, "1")
        return True

    remedies = {_UNKNOWN_OP: copy_custom_ops, bodies.CLAIMED_TOO_SOON: let_bodies_wait}
    while True:
        try:
            return create()
        except Exception as error:
            complaint = next((each for each in remedies if each in str(error)), None)
            if complaint is None or not remedies.pop(complaint)():
                raise


@contextmanager
def importing_meanwhile() -> Iterator[None]:
    """ORT frees the GIL while it loads a model, which leaves time to import what comes next."""

    def prepare() -> None:
        with suppress(Exception):  # The session's own thread will meet it, and report it.
            importlib.import_module("nxrt.ep.cpu")
            code_digest()

    helper = threading.Thread(target=prepare, name="nxrt imports")
    if "nxrt.ep.cpu" not in sys.modules:
        with suppress(RuntimeError):  # No thread can be started.
            helper.start()
    try:
        yield
    finally:
        if helper.ident:
            helper.join()  # The caller delays forks, and a child must not inherit half an import.


def _save_optimized(
    source: str | bytes, options: ort.SessionOptions, original: ort.SessionOptions | None
) -> None:
    """ORT saves no graph that holds a provider's fused nodes, so a session without nxrt does it."""
    path = options.optimized_model_filepath
    if isinstance(source, str) and os.path.exists(path) and os.path.samefile(path, source):
        raise OptionError(f"optimized_model_filepath is the model itself, {path}: choose another")
    weights = config_entry(options, "session.optimized_model_external_initializers_file_name")
    for output in filter(
        os.path.isfile, (path, os.path.join(os.path.dirname(path), weights or ""))
    ):
        spare(files_of(source), output)
    options.enable_profiling = False
    for key in DISABLE_FALLBACK_KEY, "ep.context_enable":
        if config_entry(options, key) == "1":
            options.add_session_config_entry(key, "0")
    options.add_provider_for_devices(_devices(_CPU_EP_NAME)[:1], {})
    try:
        _open(source, options, original)
    except Exception as error:
        cause = "ORT's CPU provider, which writes optimized_model_filepath, failed"
        raise type(error)(f"{cause}: {error}") from None


def _devices(ep_name: str) -> list[Any]:
    import onnxruntime as ort

    return [device for device in ort.get_ep_devices() if device.ep_name == ep_name]


def _choose_gpu(device_id: str | None) -> Any:
    register()  # ORT finds the allocator and the copies of a user's GPU values in its environment.
    devices = {x.ep_options.get("device_id"): x for x in _devices(backend.CUDA_EP_NAME)}
    if not devices:
        from nxrt.runtime import cuda

        raise NxrtError(f"there is no CUDA device: {'; '.join(cuda.missing())}")
    if device_id is not None and device_id not in devices:
        raise OptionError(f"unknown device_id {device_id}; valid values: {', '.join(devices)}")
    return devices.get(device_id) or next(iter(devices.values()))


def _require_recent_ort() -> None:
    import onnxruntime as ort

    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, API_VERSION):
        raise api.too_old(ort.__version__)


def path_or_bytes(model: object) -> str | bytes:
    if isinstance(model, str | os.PathLike):
        return reachable(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    # An isinstance check would import onnx.
    if serialize := getattr(model, "SerializeToString", None):
        return bytes(serialize())
    raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")


def _list_declines(declined: list[Any]) -> str:
    lines = [f"  {each.node.label}: {each.reason}" for each in declined[:_DECLINES_SHOWN]]
    if len(declined) > _DECLINES_SHOWN:
        lines.append(f"  and {len(declined) - _DECLINES_SHOWN} more")
    return "\n".join(["nxrt declined:", *lines])
