"""Saves a model and the inputs of its first good run, for `nxrt exec --capture`.

    FOLDER/NAME-HASH/model.onnx     with its external data beside it
    FOLDER/NAME-HASH/inputs.npz     or inputs/input_N.pb, if an input is no NumPy array

All of it is private to the user. Each part is written under a random name and then moved to one
that is free, so many processes can share a folder, and nothing is ever overwritten.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import blake3
import numpy as np

from nxrt.activation.outcomes import warn_once
from nxrt.epcontext.files import files_of
from nxrt.errors import NxrtError
from nxrt.system.files import ROOM, draft_folder, publish
from nxrt.system.paths import full_path, long_path
from nxrt.system.permissions import create_file, make_private_folder, others_have_access

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}


@contextlib.contextmanager
def reporting_failure(label: str) -> Iterator[None]:
    """A failure to capture is only a warning: the program goes on."""
    try:
        yield
    except Exception as error:
        warn_once(f"nxrt cannot capture {label}: {error}")


class Capture:
    """Of one session. Creating it saves the model, whose file may soon be gone."""

    def __init__(self, folder: str, source: str | bytes, label: str) -> None:
        self._label, self._place, self.wants_inputs = label, Path(folder), False
        with reporting_failure(self._label):
            self._place = _save_model(Path(long_path(folder, ROOM)), source)
            self.wants_inputs = not any(self._place.glob("inputs*"))

    def copy_inputs(self, feeds: Any, declared: Sequence[Any]) -> dict[str, Any] | None:
        """`declared` is the session's description of its inputs. None if none are wanted."""
        if self.wants_inputs and feeds:
            types = {each.name: each.type for each in declared}
            with reporting_failure(self._label):
                return {name: _copy(value, types.get(name, "")) for name, value in feeds.items()}
        return None

    def save_inputs(self, inputs: Mapping[str, Any]) -> None:
        self.wants_inputs = False
        with reporting_failure(self._label), draft_folder(self._place, private=True) as draft:
            if all(isinstance(x, np.ndarray) and x.dtype.kind in "biufU" for x in inputs.values()):
                _write_arrays(draft / "inputs.npz", inputs)
                publish(draft / "inputs.npz", self._place / "inputs.npz")
            else:
                _write_protos(draft / "inputs", inputs)
                publish(draft / "inputs", self._place / "inputs")


def _copy(value: Any, declared: str) -> Any:
    """`value` is anything that ORT takes as an input whose type it spells as `declared`."""
    if callable(value):
        return value()
    if hasattr(value, "is_tensor"):
        value = value.numpy()
    if isinstance(value, list) and declared.startswith("seq"):
        return [_copy(item, declared[4:-1]) for item in value]
    if isinstance(value, dict):
        return {key: _copy(x, f"({declared.partition(',')[2]}") for key, x in value.items()}
    if isinstance(value, np.ndarray):
        return value.astype(str) if value.dtype.kind in "OS" else value.copy()
    element = declared.rstrip(")").rpartition("(")[2]
    return None if value is None else np.array(value, _NUMPY_NAMES.get(element, element))


def _save_model(folder: Path, source: str | bytes) -> Path:
    """Gives the model's own folder. Its name follows from the content, so a model has only one."""
    files = [Path(path) for path in files_of(source)]
    model = source if isinstance(source, bytes) else files.pop(0)
    home = model.parent if isinstance(model, Path) else Path.cwd()
    parts = {"model.ort" if _head(model)[4:] == b"ORTM" else "model.onnx": model}
    for path in files:
        name = os.path.relpath(full_path(path), full_path(home))
        if (folded := os.path.normcase(name)).startswith(("..", "inputs")) or folded in parts:
            raise NxrtError(f"its external data cannot keep the name {name!r}")
        parts[name] = path
    digest = blake3.blake3()
    for part in parts.values():
        _ = digest.update(part) if isinstance(part, bytes) else digest.update_mmap(part)
    stem = re.sub(r"\W+", "-", model.stem)[:60].strip("-") if isinstance(model, Path) else ""
    place = folder / f"{stem or 'model'}-{digest.hexdigest(6)}"
    if not os.path.lexists(place):
        with draft_folder(folder, private=True) as draft:
            for name, part in parts.items():
                with _create(draft / "model" / name) as file:
                    if isinstance(part, bytes):
                        file.write(part)
                    else:
                        with part.open("rb") as original:
                            shutil.copyfileobj(original, file)
            publish(draft / "model", place)
    if others_have_access(place) or not all(os.path.isfile(long_path(place / x)) for x in parts):
        raise NxrtError(f"{place} exists, and is not a private folder that holds this model")
    return place


def _head(model: Path | bytes) -> bytes:
    if isinstance(model, bytes):
        return model[:8]
    with model.open("rb") as file:
        return file.read(8)


def _write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """`np.savez` would take an input named "file" for its own argument."""
    with (
        _create(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, True, 1) as archive,
    ):
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_protos(folder: Path, inputs: Mapping[str, Any]) -> None:
    """In the format of ONNX's test data sets."""
    from onnx import numpy_helper

    writers: dict[type, Any] = {list: numpy_helper.from_list, dict: numpy_helper.from_dict}
    for number, (name, value) in enumerate(inputs.items()):
        if value is not None:
            proto = writers.get(type(value), numpy_helper.from_array)(value, name)
            with _create(folder / f"input_{number}.pb") as file:
                file.write(proto.SerializeToString())


def _create(path: Path) -> Any:
    path = Path(long_path(path))
    for folder in reversed([x for x in path.parents if not x.exists()]):
        make_private_folder(folder)
    return open(path, "xb", opener=create_file)
