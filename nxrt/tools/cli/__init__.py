"""The `nxrt` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from nxrt.errors import NxrtError
from nxrt.options import OptionError
from nxrt.tools.cli import commands
from nxrt.tools.cli.arguments import parser
from nxrt.tools.document import Report, one_line, to_json, visible
from nxrt.tools.models import InputError

_FAILED, _BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 1, 2, 130, 141
_ORT_INPUT_ERRORS = "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        report, succeeded = getattr(commands, arguments.command)(arguments)
        _show(report, arguments.json)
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


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        print(to_json(report.to_dict()), flush=True)
    else:
        from nxrt.tools import terminal

        terminal.show(report)


def _status_of(error: Exception) -> int | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, InputError | OptionError | OSError):
        return _BAD_INPUT
    if type(error).__module__.startswith("onnxruntime"):
        return _BAD_INPUT if type(error).__name__ in _ORT_INPUT_ERRORS else _FAILED
    # ORT's binding raises RuntimeError, as for an output that NumPy has no type for.
    return _FAILED if isinstance(error, NxrtError | RuntimeError | MemoryError) else None
