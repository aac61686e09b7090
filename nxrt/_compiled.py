"""Compiles models ahead of time, and tells whether a compiled model suits this machine."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from nxrt import _session
from nxrt.abi.backend import METADATA_PREFIX
from nxrt.options import DISABLE_FALLBACK_KEY, Options, as_text

if TYPE_CHECKING:
    import onnx

    from nxrt.compiled.verdicts import Compatibility

_EXTERNAL_FROM_BYTES = 1 << 20


def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    output: str | os.PathLike[str],
    *,
    cpu: str | None = None,
    cores: int | None = None,
    embed: bool = False,
    strict: bool = False,
    **provider_options: object,
) -> list[Path]:
    """Writes a model that holds nxrt's code and packed weights, and gives the files written.

    The model comes first in that list. Unless `embed` is set, the others must stay beside it.
    `cpu` names a level such as "x86-64-v3", and need not be one that this machine can run.
    `cores` is how many to divide the work for. Both default to this machine's.
    With `strict`, a node that nxrt declines is an error. A failure leaves no file behind.
    """
    given = {name: as_text(value) for name, value in provider_options.items()}
    given |= {name: str(x) for name, x in (("cpu", cpu), ("cores", cores)) if x is not None}
    Options.parse(given)
    source, output = _session.path_or_bytes(model), Path(output)
    if isinstance(source, str) and output.exists() and output.samefile(source):
        raise ValueError(f"the output {output} is the model to compile: choose another name")
    if output.is_dir():
        raise IsADirectoryError(f"the output {output} is a folder: give the name of a file")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"the folder of the output {output} does not exist")
    with tempfile.TemporaryDirectory(prefix=".nxrt-", dir=output.parent) as drafts:
        draft = Path(drafts, output.name).absolute()
        with _session.explaining_declines():
            _compile_to(draft, source, embed, strict, given)
        others = sorted(path for path in draft.parent.iterdir() if path != draft)
        written = [
            path.replace(output.with_name(path.name)) for path in others if path.stat().st_size
        ]
        return [draft.replace(output), *written]


def _compile_to(
    output: Path, source: str | bytes, embed: bool, strict: bool, given: dict[str, str]
) -> None:
    import onnxruntime as ort

    _session.register()
    options = ort.SessionOptions()
    options.add_provider_for_devices(_session._devices(_session.get_ep_name())[:1], given)
    if strict:
        options.add_session_config_entry(DISABLE_FALLBACK_KEY, "1")
    else:
        options.add_provider_for_devices(_session._devices(_session._CPU_EP_NAME)[:1], {})
    ort.ModelCompiler(
        options,
        source,
        embed_compiled_data_into_model=embed,
        external_initializers_file_path=None if embed else f"{output.stem}_ort.bin",
        external_initializers_size_threshold=_EXTERNAL_FROM_BYTES,
        flags=ort.OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED,
        # What a session shows to nxrt. Higher levels depend on the CPU, and are applied at load.
        graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    ).compile_to_file(os.fspath(output))


def compatibility(path_or_info: str | os.PathLike[str]) -> Compatibility:
    """The `.verdict` on a compiled model for this machine, and its `.reason`.

    The verdict is "optimal", "prefer_recompilation", "unsupported" or "not_applicable". A string
    counts as a path if it names a file or ends in ".onnx", and else as a compatibility string.
    """
    from nxrt.compiled.verdicts import PREFIX, judge

    text = os.fspath(path_or_info)
    is_path = not isinstance(path_or_info, str) or (
        not text.startswith(PREFIX) and (text.endswith(".onnx") or os.path.isfile(text))
    )
    return judge(_info_in(text) if is_path else text)


def _info_in(path: str) -> str:
    from onnxruntime.capi import _pybind_state

    with open(path, "rb"):  # A missing or unreadable file gets Python's usual error.
        name = _session.get_ep_name()
    if read := getattr(_pybind_state, "get_compatibility_info_from_model", None):
        return read(path, name) or ""
    import onnx  # The first ORT 1.24 lacks that function.

    entries = onnx.load(path, "protobuf", load_external_data=False).metadata_props
    return next((entry.value for entry in entries if entry.key == METADATA_PREFIX + name), "")
