"""Reads inputs from files, and writes outputs."""

from __future__ import annotations

import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nxrt.dtypes import Array
from nxrt.tools.feeds import FromFile
from nxrt.tools.models import InputError, check_file

_NUMPY_MAGIC = b"\x93NUMPY", b"PK"
_DAMAGE = (
    *(ValueError, EOFError, RuntimeError, SyntaxError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)

Key = str | FromFile


def read_inputs(arguments: Sequence[str]) -> dict[Key, Array]:
    """Each argument is `FILE`, `NAME=FILE` or a folder of `input_N.pb`."""
    feeds: dict[Key, Array] = {}
    for key, value in (pair for argument in arguments for pair in _read_argument(argument)):
        if key in feeds:
            raise InputError(f"the input {getattr(key, 'path', key)!r} is given twice")
        feeds[key] = value
    return feeds


def write_outputs(path: str, outputs: Mapping[str, Any]) -> None:
    """`np.savez` would take an output named "file" for its own argument."""
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise InputError(f"the output {name!r} is no tensor, so an .npz file cannot hold it")
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value.astype(str) if value.dtype == object else value)


def _read_argument(argument: str) -> Iterator[tuple[Key, Array]]:
    if os.path.isdir(argument):
        paths = sorted(Path(argument).glob("input_*.pb"))
        if not paths:
            raise InputError(f"the folder {argument!r} holds no input_N.pb file")
        for each in paths:
            yield from _read_file(str(each))
    elif os.path.exists(argument) or "=" not in argument:
        yield from _read_file(argument)
    else:
        name, _, path = argument.partition("=")
        arrays = dict(_read_file(os.path.expanduser(path)))
        if len(arrays) != 1:
            raise InputError(f"{path!r} holds {len(arrays)} arrays: give it without a name")
        yield name, next(iter(arrays.values()))


def _read_file(path: str) -> list[tuple[Key, Array]]:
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


def _read_tensor(path: str) -> tuple[Key, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(Path(path).read_bytes())
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return FromFile(path, tensor.name), onnx.numpy_helper.to_array(tensor)
    except (DecodeError, KeyError, TypeError, ValueError):
        pass
    raise InputError(f"the input file {path!r} does not hold a whole ONNX tensor")
