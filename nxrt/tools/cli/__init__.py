"""The `nxrt` command."""

from __future__ import annotations

import errno
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from nxrt.activation import command
from nxrt.epcontext.files import OutputError, files_of, spare
from nxrt.errors import NxrtError
from nxrt.options import OptionError
from nxrt.tools.cli import commands
from nxrt.tools.cli.arguments import parser
from nxrt.tools.cli.files import named_files
from nxrt.tools.cli.imports import import_one
from nxrt.tools.models import InputError
from nxrt.tools.report import terminal
from nxrt.tools.report.base import Report, to_json
from nxrt.tools.report.wording import one_line, visible

_FAILED, _BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 1, 2, 130, 141
_ORT_INPUT_ERRORS = "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile"


def main(argv: Sequence[str] | None = None) -> int:
    if (words := sys.argv[1:] if argv is None else argv) and words[0] == "exec":
        return command.main(words[1:])
    arguments = parser().parse_args(argv)
    try:
        imported = list(filter(None, map(import_one, arguments.imports)))
        _check_outputs(arguments, imported)
        report, succeeded = getattr(commands, arguments.command)(arguments)
        _print(report, arguments.json)
        if arguments.save:
            report.save(arguments.save)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Or Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        status = _status_of(error)
        if status is None:
            raise
        print(f"nxrt: {visible(one_line(str(error)))}", file=sys.stderr)
        return status
    return 0 if succeeded else _FAILED


def _print(report: Report, as_json: bool) -> None:
    try:
        if as_json:
            print(to_json(report.to_dict()), flush=True)
        else:
            terminal.show(report)
    except OSError as error:
        if error.errno == errno.EINVAL:  # Windows says so of a pipe whose reader has gone.
            raise BrokenPipeError from error
        raise


def _check_outputs(arguments: Namespace, imported: list[str]) -> None:
    """Fails, before any work, if an output file is also an input or another output."""
    given = vars(arguments)
    outputs = [given[name] for name in ("output", "trace", "save") if given.get(name)]
    if not outputs:
        return
    inputs = [path for each in given.get("input", ()) for _, path in named_files(each)]
    for output in filter(os.path.isfile, outputs):
        spare([*imported, *inputs, *(files_of(given["model"]) if "model" in given else ())], output)
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise OutputError(f"{outputs[0]} is given for two outputs: choose another name for one")


def _status_of(error: Exception) -> int | None:
    """The exit status for an error. None for a bug, which keeps its traceback."""
    if isinstance(error, InputError | OutputError | OptionError | OSError):
        return _BAD_INPUT
    if type(error).__module__.startswith("onnxruntime"):
        return _BAD_INPUT if type(error).__name__ in _ORT_INPUT_ERRORS else _FAILED
    # ORT's binding raises RuntimeError, as for an output that NumPy has no type for.
    return _FAILED if isinstance(error, NxrtError | RuntimeError | MemoryError) else None
