"""The adapter for `onnxruntime.InferenceSession`.

It replaces the one method that creates the native session, for the constructor, for
`set_providers` and for ORT's own fallback. The class stays the same object, so earlier imports and
subclasses are covered. That method now does:

    try:    create the session from a copy of its options, with nxrt among the providers
    except: create it as the package asked; if that works, warn

Whatever else nxrt keeps lies on the native session, which packages leave out when they pickle.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from onnxruntime.capi import _pybind_state as binding
from onnxruntime.capi import onnxruntime_inference_collection as collection

from nxrt.activation import providers, settings
from nxrt.activation.bound_inputs import RecordingBinding
from nxrt.activation.capture import Capture
from nxrt.activation.outcomes import Outcome
from nxrt.activation.providers import CPU, NXRT
from nxrt.ep import background, sessions
from nxrt.ep.ort_options import copy_options
from nxrt.system.forks import RunLock, delaying_forks

_CUDA = "CUDAExecutionProvider"
_TENSORRT = {"TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"}
_CONSTRUCTED = "_model_bytes", "_sess_options", "_sess_options_initial", "_read_config_from_model"
"""With the model's path, what ORT's constructor has set by the time that it calls our method."""
_Native: Any = binding.InferenceSession

Create = Callable[..., None]


def replacements() -> Iterator[tuple[Any, str, Any]]:
    owner = collection.InferenceSession
    original = owner._create_inference_session

    @functools.wraps(original)
    def create(self: Any, providers: Any, provider_options: Any, *rest: Any, **named: Any) -> None:
        def create_with(session: Any, *provider_arguments: Any) -> None:
            original(session, *provider_arguments, *rest, **named)

        chosen = settings.current()
        if chosen is None or _is_called_by_nxrt():
            return create_with(self, providers, provider_options)
        return _create(self, create_with, (providers, provider_options), chosen)

    yield owner, "_create_inference_session", create
    yield binding, "InferenceSession", NativeSession
    if (chosen := settings.current()) and chosen.capture:
        yield binding, "SessionIOBinding", RecordingBinding


def _is_called_by_nxrt() -> bool:
    """nxrt's own sessions stay as they are, or `nxrt.check` would compare nxrt with itself."""
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(2))
    )
    return any(str(name).startswith("nxrt.") for name in callers)


def _create(
    session: Any, create: Create, asked: tuple[Any, Any], chosen: settings.Settings
) -> None:
    """`create(session, providers, provider_options)` is ORT's method. `asked` are the last two."""
    available = [*binding.get_available_providers(), NXRT]
    named = None
    with contextlib.suppress(ValueError):
        normalized = collection.check_and_normalize_provider_args(*asked, available)
        named = dict(zip(*normalized, strict=True))
    if named is None:
        return create(session, *asked)  # ORT now raises that error, and prepares its own fallback.
    others = _without_nxrt(named)
    source, given = session._model_path or session._model_bytes, session._sess_options
    outcome = Outcome(source, chosen)
    if chosen.start == "background" and _start_on_ort(session, create, named, chosen, outcome):
        return None
    try:
        with delaying_forks(), sessions.new_providers() as made:
            copy = providers.with_nxrt(given, source, named, chosen.options)
            _create_on_nxrt(session, create, named, copy)
            outcome.served(made[-1:])
    except Exception as error:
        cause: str | None = str(error)
    else:
        cause = None
    if cause is not None:
        session._sess_options = given
        # If ORT fails too, its error is the one that the package knows.
        create(session, others, None)
        outcome.left_to_ort(cause)
    if isinstance(native := session._sess, NativeSession):
        if cause is None:
            native.fallback = _Fallback(session, given, others, outcome)
        if chosen.capture:
            native.capture = Capture(chosen.capture, source, outcome.model)
    return None


def _without_nxrt(named: providers.Providers) -> list[Any]:
    return [(name, options) for name, options in named.items() if name != NXRT]


def _start_on_ort(
    session: Any,
    create: Create,
    named: providers.Providers,
    chosen: settings.Settings,
    outcome: Outcome,
) -> bool:
    """Creates the session as the package asked, and a twin on nxrt later. False if it cannot."""
    source, given, others = outcome.source, session._sess_options, _without_nxrt(named)
    own = {**chosen.options, **named.get(NXRT, {})}
    if providers.has_accelerator(given, named) or not sessions.can_start_on_ort(source, given, own):
        return False
    # Of ORT's own class, and with no attribute of a subclass, which could refer to the session.
    twin = object.__new__(collection.InferenceSession)
    vars(twin).update({name: getattr(session, name) for name in _CONSTRUCTED})
    twin._model_path = session._model_path and source
    capture, kept = None, None

    def load_on_ort() -> Any:
        nonlocal capture, kept
        if given is not None:
            # The package may change its options before the second load.
            kept = copy_options(given, source)
            kept.optimized_model_filepath = ""  # The first load writes that file.
        create(session, others, None)
        if chosen.capture and isinstance(session._sess, NativeSession):
            capture = session._sess.capture = Capture(chosen.capture, source, outcome.model)
        return session

    def load_on_nxrt() -> Any:
        with sessions.new_providers() as made:
            copy = providers.with_nxrt(kept, source, named, own | background.AS_ON_ORT)
            _create_on_nxrt(twin, create, named, copy)
            outcome.served(made[-1:])
        if isinstance(native := twin._sess, NativeSession):
            native.fallback, native.capture = _Fallback(twin, given, others, outcome), capture
        return twin

    if background.Job(source, load_on_nxrt, outcome.left_to_ort).start_after(load_on_ort) is None:
        return False
    outcome.loaded_on_ort()
    if chosen.report:
        weakref.finalize(session._sess, outcome.ended)
    return True


def _create_on_nxrt(session: Any, create: Create, named: providers.Providers, copy: Any) -> None:
    """`copy` is what `providers.with_nxrt` made of the session's options."""
    given = session._sess_options
    if copy is None:
        return create(session, None, None)
    if saved_path := copy.optimized_model_filepath:
        # ORT saves no graph that holds fused nodes, so a session without nxrt writes the file.
        create(session, _without_nxrt(named), None)
        copy.optimized_model_filepath = ""
    available = binding.get_available_providers()
    session._register_ep_custom_ops(copy, [*named], [*named.values()], available)

    def create_from_copy() -> None:
        session._sess_options = copy
        create(session, None, None)

    with sessions.importing_meanwhile():
        sessions.with_remedies(create_from_copy, copy, given)
    session._sess_options.optimized_model_filepath = saved_path
    if _CUDA in named and _TENSORRT & {*named} & {*available}:
        session._fallback_providers = [_CUDA, CPU]  # ORT's rule, for which it now lacked the names.
    return None


class _Fallback:
    """The same model on ORT alone, for a run that fails on nxrt. It is loaded at the first."""

    def __init__(self, session: Any, given: Any, others: list[Any], outcome: Outcome) -> None:
        self._arguments, self._outcome = (outcome.source, given, others), outcome
        self._reported: list[str] = session._providers
        """The list that `get_providers` returns."""
        self._loading, self._native = RunLock(), None

    def load(self) -> Any:
        with self._loading.lock:
            if self._native is None:
                self._native = collection.InferenceSession(
                    *self._arguments, enable_fallback=0
                )._sess
            return self._native

    def announce(self, failure: Exception) -> None:
        self._reported[:] = [name for name in self._reported if name != NXRT]
        self._outcome.moved_to_ort(str(failure))


class NativeSession(_Native):  # type: ignore[misc]
    """ORT's native session, which moves to ORT for good if a run fails on nxrt and not there."""

    fallback: _Fallback | None = None
    capture: Any = None
    _successor: Any = None

    def run(self, names: Any, feeds: Any, options: Any) -> Any:
        return self._call(_Native.run, feeds, names, feeds, options)

    def run_with_ort_values(self, feeds: Any, *rest: Any) -> Any:
        return self._call(_Native.run_with_ort_values, feeds, feeds, *rest)

    def run_async(self, names: Any, feeds: Any, *rest: Any) -> Any:
        return self._call(_Native.run_async, feeds, names, feeds, *rest)

    def run_with_iobinding(self, bound: Any, *rest: Any) -> Any:
        return self._call(_Native.run_with_iobinding, getattr(bound, "feeds", None), bound, *rest)

    def run_with_ortvaluevector(self, options: Any, names: Any, values: Any, *rest: Any) -> Any:
        feeds = self.capture and {name: values[index] for index, name in enumerate(names)}
        return self._call(_Native.run_with_ortvaluevector, feeds, options, names, values, *rest)

    def _call(self, method: Any, feeds: Any, *arguments: Any) -> Any:
        # Copied before the run, whose outputs may be bound to the same memory.
        inputs = self.capture and self.capture.copy_inputs(feeds, self.inputs_meta)
        try:
            result = method(self._successor or self, *arguments)
        except Exception as failure:
            if self.fallback is None or not _is_from_nxrt(failure):
                raise
            try:
                result = method(successor := self.fallback.load(), *arguments)
            except Exception:
                raise failure from None  # The inputs are to blame, so the session stays on nxrt.
            self._successor = successor
            self.fallback.announce(failure)
        if inputs:
            self.capture.save_inputs(inputs)
        return result


def _is_from_nxrt(failure: Exception) -> bool:
    """ORT names the failing node, and a fused node's name begins with its provider's."""
    return NXRT in str(failure) and "terminate flag" not in str(failure)
