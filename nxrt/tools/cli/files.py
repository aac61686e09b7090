"""Reads inputs from files, and writes outputs."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nxrt.dtypes import Array
from nxrt.system.paths import long_path
from nxrt.tools.feeds import Encoded, FromFile
from nxrt.tools.models import InputError, check_file

_NUMPY_MAGIC = b"\x93NUMPY", b"PK"
_DAMAGE = (
    *(ValueError, EOFError, RuntimeError, SyntaxError, TypeError, OverflowError, MemoryError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)

Key = str | FromFile
Value = Array | Encoded


def read_inputs(arguments: Sequence[str]) -> dict[Key, Value]:
    """Each argument is `FILE`, `NAME=FILE` or a folder of `input_N.pb`."""
    feeds: dict[Key, Value] = {}
    for key, value in (pair for argument in arguments for pair in _read_argument(argument)):
        if key in feeds:
            raise InputError(f"the input {getattr(key, 'path', key)!r} is given twice")
        feeds[key] = value
    return feeds


def read_samples(arguments: Sequence[str]) -> list[dict[Key, Value]]:
    """Each .npz file or folder is one sample. Any other argument gives an input of them all."""
    whole = [x for x in arguments if _is_sample(long_path(x))]
    shared = [x for x in arguments if x not in whole]
    groups = [[x, *shared] for x in whole] or [shared] * bool(shared)
    return list(map(read_inputs, groups))


def _is_sample(path: str) -> bool:
    return os.path.isdir(path) or (os.path.exists(path) and zipfile.is_zipfile(path))


def write_outputs(path: str, outputs: Mapping[str, Any]) -> None:
    """Writes an .npz file. `np.savez` would mistake an output named "file" for its own argument."""
    arrays: dict[str, Array] = {}
    for name, array in (pair for output in outputs.items() for pair in _arrays_in(*output)):
        if arrays.setdefault(name, array) is not array:
            raise InputError(f"two outputs would both be saved as {name!r}: rename one")
    # zipfile trusts `tell`, which a device such as /dev/null gets wrong.
    with tempfile.TemporaryFile() as draft:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, value in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, value.astype(str) if value.dtype == object else value)
        draft.seek(0)
        with open(path, "wb") as file:
            shutil.copyfileobj(draft, file)


def _arrays_in(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """A sequence gives `name/0`..., and a map `name/keys` and `name/values`.

    Maps with the same keys, as ZipMap gives them, become one `values` with a row for each.
    """
    maps = value if isinstance(value, list) and all(isinstance(x, dict) for x in value) else []
    if isinstance(value, dict):
        yield f"{name}/keys", np.array(list(value))
        yield f"{name}/values", np.array(list(value.values()))
    elif maps and all(list(x) == list(maps[0]) for x in maps):
        yield f"{name}/keys", np.array(list(maps[0]))
        yield f"{name}/values", np.array([list(x.values()) for x in maps])
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _arrays_in(f"{name}/{position}", item)
    elif value is not None:
        yield name, np.asarray(value)


def named_files(argument: str) -> list[tuple[str | None, str]]:
    """The files that an argument stands for, each with the input's name if that was given."""
    if os.path.isdir(folder := long_path(argument, len("/input_1000.pb"))):
        paths = sorted(Path(folder).glob("input_*.pb"))
        if not paths:
            raise InputError(f"the folder {argument!r} holds no input_N.pb file")
        return [(None, str(path)) for path in paths]
    if os.path.exists(path := long_path(argument)) or "=" not in argument:
        return [(None, path)]
    name, _, path = argument.partition("=")
    return [(name, long_path(os.path.expanduser(path)))]


def _read_argument(argument: str) -> Iterator[tuple[Key, Value]]:
    for name, path in named_files(argument):
        found = _read_file(path)
        if name is None:
            yield from found
        elif len(found) == 1:
            yield name, found[0][1]
        else:
            raise InputError(f"{path!r} holds {len(found)} arrays: give it without a name")


def _read_file(path: str) -> Sequence[tuple[Key, Value]]:
    check_file(path, "input file")
    with open(path, "rb") as file:
        is_numpy = file.read(8).startswith(_NUMPY_MAGIC)
    if is_numpy:
        return _read_numpy(path)
    if path.lower().endswith(".pb"):
        return [_read_tensor(path)]
    raise InputError(f"the input file {path!r} is not in .npy, .npz or ONNX's .pb format")


def _read_numpy(path: str) -> list[tuple[Key, Array]]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return [(FromFile(path), loaded)]
            arrays = dict(loaded)
    except _DAMAGE as error:
        raise InputError(f"cannot read the input file {path!r}: {error}") from None
    if not arrays or not all(isinstance(value, np.ndarray) for value in arrays.values()):
        raise InputError(f"the input file {path!r} must hold NumPy arrays, and nothing else")
    # What `np.savez` calls an array that it was given without a name.
    if list(arrays) == ["arr_0"]:
        return [(FromFile(path, "arr_0"), arrays["arr_0"])]
    return list(arrays.items())


def _read_tensor(path: str) -> tuple[Key, Value]:
    import onnx
    from google.protobuf.message import DecodeError

    content = Path(path).read_bytes()
    with contextlib.suppress(DecodeError, KeyError, TypeError, ValueError):
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return FromFile(path, tensor.name), onnx.numpy_helper.to_array(tensor)
    return FromFile(path), Encoded(path, content)
