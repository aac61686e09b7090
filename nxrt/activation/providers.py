"""Builds the `SessionOptions` that hold a package's providers, with nxrt ahead of the CPU's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnxruntime as ort

from nxrt.ep import sessions
from nxrt.ep.ort_options import config_entry, copy_options
from nxrt.ep.settings import MAX_SHAPES_KEY
from nxrt.errors import NxrtError
from nxrt.options import DISABLE_FALLBACK_KEY

NXRT, CPU = sessions.get_ep_name(), "CPUExecutionProvider"
_NO_ACCELERATORS = {NXRT, CPU, "AzureExecutionProvider"}
# A model with no nodes, whose output is its input.
_PROBE_MODEL = bytes.fromhex(
    "08083a1d1201675a0b0a017812060a0408011200620b0a017812060a040801120042040a001011"
)

Providers = Mapping[str, Mapping[str, str]]
"""The options of each provider, by its name, in order of priority."""


def with_nxrt(given: Any, source: str | bytes, named: Providers, own: Mapping[str, str]) -> Any:
    """A copy of the options `given`, or None if they hold nxrt already. `own` are nxrt's options.

    As in ORT, providers that are `named` take the place of any that the options hold.
    """
    copy = ort.SessionOptions() if given is None else copy_options(given, source)
    if config_entry(copy, "ep.context_enable") == "1" and NXRT not in named:
        raise NxrtError("the session writes a compiled model, which would then need nxrt")
    held = [] if named or not (given and given.has_providers()) else _held_providers(given)
    if NXRT in held:
        return None
    is_strict = config_entry(copy, DISABLE_FALLBACK_KEY) == "1"
    if _NO_ACCELERATORS.issuperset([*named, *held]):
        if config_entry(copy, MAX_SHAPES_KEY):
            # A hint for planning GPU memory, with which ORT accepts no fused node.
            copy.add_session_config_entry(MAX_SHAPES_KEY, "")
    elif is_strict and NXRT not in named:
        raise NxrtError(f"{DISABLE_FALLBACK_KEY} keeps the model on its accelerator")

    if held:
        with sessions.options_editor() as editor:
            editor.copy_providers(given, copy)
            editor.insert_provider(copy, held.index(CPU), own)
        return copy
    names = [*named] if CPU in named else [*named, CPU]
    position = min(names.index(name) for name in (NXRT, CPU) if name in names)
    for name in names[:position]:
        _add(copy, name, named[name])
    with sessions.options_editor() as editor:
        editor.add_provider(copy, {**own, **named.get(NXRT, {})})
    for name in names[position:]:
        if name != NXRT and not (name == CPU and is_strict):
            _add(copy, name, named.get(name, {}))
    return copy


def has_accelerator(given: Any, named: Providers) -> bool:
    """Whether the session may have one. What its options hold cannot be seen without a load."""
    return (
        not _NO_ACCELERATORS.issuperset(named) if named else bool(given and given.has_providers())
    )


def _add(options: Any, name: str, provider_options: Mapping[str, str]) -> None:
    try:
        options.add_provider(name, dict(provider_options))
    except Exception as error:
        # ORT too goes on without a provider that this build or this machine lacks.
        if "Failed to add provider" not in str(error):
            raise


def _held_providers(given: Any) -> list[str]:
    """The names of those that `add_provider` and the like have added, and then the CPU's."""
    probe = ort.SessionOptions()
    probe.intra_op_num_threads, probe.log_severity_level = 1, 4
    probe.use_per_session_threads = given.use_per_session_threads
    with sessions.options_editor() as editor:
        editor.copy_providers(given, probe)
    if probe.has_providers():
        return list(ort.InferenceSession(_PROBE_MODEL, probe).get_providers())
    # The options hold a selection policy, which ORT ignores once a provider is added.
    if not _NO_ACCELERATORS.issuperset(device.ep_name for device in ort.get_ep_devices()):
        raise NxrtError("the session chooses among accelerators by a policy")
    return []
