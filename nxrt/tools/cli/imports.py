"""`--import`: runs a Python file or module, or loads a plugin, so that its ops are defined."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import traceback
from pathlib import Path

from nxrt.errors import NxrtError
from nxrt.extend.plugins import load_plugin
from nxrt.system.paths import long_path
from nxrt.tools.models import InputError, check_file

_LIBRARY = re.compile(r"\.(so(\.\d+)*|dll|dylib)$", re.IGNORECASE)


def import_one(name: str) -> str | None:
    """Gives the file that it read. Whatever that prints goes to standard error."""
    path, is_path = long_path(name), os.path.basename(name) != name
    is_file = os.path.isfile(path) or is_path or name.endswith(".py") or _LIBRARY.search(name)
    if is_file and not os.path.isdir(path):
        check_file(path, "file to import")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            if not is_file:
                return _import_module(name)
            (load_plugin if _is_library(path) else _run_file)(os.path.abspath(path))
    except NxrtError as error:
        raise InputError(f"cannot import {name!r}: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {name!r}: {_described(error)}") from None
    return path


def _is_library(path: str) -> bool:
    if os.path.isdir(path):
        return False
    with open(path, "rb") as file:
        return bool(_LIBRARY.search(path)) or file.read(4) == b"\x7fELF"


def _import_module(name: str) -> str | None:
    if not all(part.isidentifier() for part in name.split(".")):
        raise NxrtError("it is neither a file nor the name of a module")
    sys.path.append(os.getcwd())  # `python -m nxrt` has it already.
    return getattr(importlib.import_module(name), "__file__", None)


def _run_file(path: str) -> None:
    """As a module whose neighbours can be imported. Its `__main__` block does not run."""
    stem = Path(path).stem
    sys.path.append(os.path.dirname(path))
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(stem) if stem.isidentifier() and stem != "__main__" else None
    if spec and spec.origin in (path, os.path.join(path, "__init__.py")):
        importlib.import_module(stem)
        return
    # Its name is another module's, or none at all. Out of `sys.modules`, its functions are
    # pickled by value, which is how they reach the workers of `nxrt bench`.
    source = importlib.machinery.SourceFileLoader("_nxrt_imported", path)
    spec = importlib.machinery.ModuleSpec(source.name, source, origin=path)
    spec.has_location = True
    sys.modules[source.name] = module = importlib.util.module_from_spec(spec)
    try:
        source.exec_module(module)
    finally:
        del sys.modules[source.name]


def _described(error: BaseException) -> str:
    """With the innermost line that is the user's. A syntax error names its own."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    ours = str(Path(__file__).parents[2]), os.path.dirname(contextlib.__file__), "<frozen"
    frames = [
        x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)
    ]
    if isinstance(error, SyntaxError) or not frames:
        return text
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})"
