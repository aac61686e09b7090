"""Compiles models ahead of time, and tells whether a compiled model suits this machine and user."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nxrt import target
from nxrt.abi.backend import METADATA_PREFIX
from nxrt.ep import sessions
from nxrt.ep.samples import REHEARSAL_KEY, Notes
from nxrt.epcontext import files, keys
from nxrt.epcontext.compatibility import PREFIX, Compatibility, judge
from nxrt.epcontext.labels import with_numeric_labels
from nxrt.epcontext.seals import add_seal
from nxrt.errors import NxrtError
from nxrt.options import as_text
from nxrt.system.files import draft_folder, replace_files
from nxrt.system.paths import long_path, stays_inside, utf8_paths

if TYPE_CHECKING:
    import onnx

Sample = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]]
"""The feeds of one run, or a function that makes them for a session of the model."""

_EXTERNAL_FROM_BYTES = 1 << 20
_WORST_FIRST = "unsupported", "prefer_recompilation", "optimal", "not_applicable"


def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    output: str | os.PathLike[str],
    *,
    device: str = "cpu",
    cpu: str | None = None,
    cores: int | None = None,
    embed: bool = False,
    strict: bool = False,
    samples: Iterable[Sample] = (),
    **provider_options: object,
) -> list[Path]:
    """Writes a model that holds nxrt's code and packed weights, and gives the files written.

    The model comes first in that list. Unless `embed` is set, the others must stay beside it.
    `cpu` names a level such as "x86-64-v3", and need not be one that this machine can run.
    `cores` is how many to divide the work for. Both default to this machine's.
    With `device="cuda"`, the code is for the compute capability of this machine's GPU.
    `samples` are feeds as for `run`. The model is run on each, and stores the variants they need.
    With `strict`, a node that nxrt declines is an error. A failure leaves no file behind,
    and no file of `model` is ever replaced.
    """
    given = {name: as_text(value) for name, value in provider_options.items()}
    given |= {name: str(x) for name, x in (("cpu", cpu), ("cores", cores)) if x is not None}
    ep_name = sessions.provider_for(device, given)
    source, output = sessions.path_or_bytes(model), Path(output)
    if output.name not in ("", "..") and not stays_inside(output.name):
        raise files.OutputError(f"no file can be named {output.name!r} on this system")
    output = Path(long_path(output, len("_nxrt.bin")))
    if isinstance(source, str) and output.exists() and output.samefile(source):
        raise files.OutputError(f"the output {output} is the model to compile: choose another name")
    inputs = files.files_of(source)
    _check_replaceable(output, inputs)
    if not output.parent.is_dir():
        raise FileNotFoundError(f"the folder of the output {output} does not exist")
    if isinstance(samples, Mapping):
        raise TypeError("samples is a list of feeds: write samples=[feeds]")
    source, samples = with_numeric_labels(source), list(samples)
    notes = _rehearse(source, strict, given | {"device": device}, samples) if samples else None
    with draft_folder(output.parent) as drafts:
        draft = Path(long_path(drafts.absolute() / output.name, len("_nxrt.bin")))
        with (
            sessions.explaining_declines(),
            utf8_paths(),  # ORT's ModelCompiler would garble them.
            notes.in_force() if notes else contextlib.nullcontext(),
        ):
            _compile_to(draft, source, embed, strict, given, ep_name)
        others = sorted(x for x in draft.parent.iterdir() if x != draft and x.stat().st_size)
        for path in others:
            _check_replaceable(output.with_name(path.name), inputs)
        if (weights := draft.with_name(_ort_file_name(draft))) in others:
            add_seal(draft, weights, ep_name)
        beside = {output.with_name(path.name): path for path in others}
        replace_files(beside | {output: draft})
        return [output, *beside]


def _rehearse(
    source: str | bytes, strict: bool, given: dict[str, str], samples: list[Sample]
) -> Notes:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry(REHEARSAL_KEY, "1")
    # The variants that a compiled source holds would hide the need for them.
    here: dict[str, Any] = given | {"stored_code": "ignore"}
    if here.get("cpu") in target.LEVELS.keys() - {level.name for level in target.runnable()}:
        del here["cpu"]
    providers: list[Any] = []

    def keep(provider: Any) -> Any:
        providers.append(provider)
        return provider

    with sessions.intercepted(keep):
        session = sessions.session(source, options, strict=strict, **here)
    notes = Notes(providers[-1].partitions if providers else ())
    for number, sample in enumerate(samples):
        feeds = sample(session) if callable(sample) else sample
        if not isinstance(feeds, Mapping):
            raise TypeError(
                f"samples[{number}] must be a dict of inputs, not {type(feeds).__name__}"
            )
        try:
            session.run(None, dict(feeds))
        except Exception as error:
            raise NxrtError(f"the model fails on samples[{number}]: {error}") from None
    return notes


def _check_replaceable(output: Path, inputs: list[str]) -> None:
    if output.is_dir():
        raise IsADirectoryError(f"the output {output} is a folder: give the name of a file")
    if output.exists() and not output.is_file():
        raise files.OutputError(f"the output {output} is not a regular file")
    files.spare(inputs, output)


def _ort_file_name(output: Path) -> str:
    return f"{output.stem}_ort.bin"


def _compile_to(
    output: Path,
    source: str | bytes,
    embed: bool,
    strict: bool,
    given: dict[str, str],
    ep_name: str,
) -> None:
    import onnxruntime as ort

    options = ort.SessionOptions()
    sessions.add_providers(options, given, strict, ep_name)
    ort.ModelCompiler(
        options,
        source,
        embed_compiled_data_into_model=embed,
        external_initializers_file_path=None if embed else _ort_file_name(output),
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
    text = os.fspath(path_or_info)
    is_path = not isinstance(path_or_info, str) or (
        not text.startswith(PREFIX) and (text.endswith(".onnx") or os.path.isfile(long_path(text)))
    )
    if not is_path:
        return judge(text)
    if (model := files.parse(Path(long_path(text)).read_bytes())) is None:
        raise NxrtError(f"{text!r} is not an ONNX model, or is cut short")
    ours = [METADATA_PREFIX + name for name in sessions.get_ep_names()]
    stated = next((entry.value for entry in model.metadata_props if entry.key in ours), "")
    found = [*_judge_archives(model, text), judge(stated if isinstance(stated, str) else "")]
    return min(found, key=lambda each: _WORST_FIRST.index(each.verdict))


def _judge_archives(model: onnx.ModelProto, path: str) -> Iterator[Compatibility]:
    """The verdict on each archive itself, since the model's metadata could be out of date."""
    from nxrt.epcontext.loading import MissingSideFile, archive_in
    from nxrt.epcontext.reader import StoredModel

    payloads = {
        (payload, node.get("embed_mode", 1)): None
        for node in files.context_attributes(model)
        if node.get("source") in [name.encode() for name in sessions.get_ep_names()]
        and node.get("main_context", 1)
        and isinstance(payload := node.get("ep_cache_context"), bytes)
    }
    for payload, embed_mode in payloads:
        try:
            content = archive_in(np.frombuffer(payload, np.uint8), embed_mode, path)
            yield StoredModel(content).compatibility()
        except MissingSideFile:
            continue
        except NxrtError as error:
            yield Compatibility("unsupported", str(error))


def public_key() -> str:
    """The public half of the key that signs this user's compiled models. It is made on first use.

    A process with it in the environment variable `NXRT_TRUSTED_KEYS` runs their stored code.
    """
    return keys.public_text(keys.private_key())
