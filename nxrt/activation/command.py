"""`nxrt exec`: turns nxrt on in every Python process that a command starts.

The settings and a `sitecustomize` module go into the environment, and the command then replaces
this process. So signals, the terminal and the exit status need no passing on. Only Windows,
which cannot replace a process, and `--report` leave a process in between.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nxrt.activation import settings, supervisor
from nxrt.errors import NxrtError
from nxrt.system import commands
from nxrt.system.paths import long_path
from nxrt.system.permissions import make_private_folder

PURPOSE = "run a command with nxrt in each session that its Python processes create"
_OPTION_HELP = "of the provider, or start=background"
_BAD_INPUT, _CANNOT_RUN, _NOT_FOUND = 2, 126, 127
_STARTUP = str(Path(__file__).absolute().with_name("startup"))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise NxrtError(f"{message} (see `nxrt exec --help`)")


def main(words: Sequence[str]) -> int:
    """Returns only if the command could not be started, with the status that a shell gives."""
    usage = "%(prog)s [-o KEY=VALUE] [--report] [--capture FOLDER] -- COMMAND ..."
    add = (parser := _Parser("nxrt exec", usage, PURPOSE)).add_argument
    add("-o", "--option", action="append", default=[], metavar="KEY=VALUE", help=_OPTION_HELP)
    add("--report", action="store_true", help="list each model at exit, on standard error")
    add("--capture", metavar="FOLDER", help="save each model with its first inputs")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    try:
        return _execute(parser.parse_args(words))
    except (NxrtError, OSError) as error:
        _say(str(error))
        return _BAD_INPUT


def _execute(arguments: argparse.Namespace) -> int:
    command = arguments.words[arguments.words[:1] == ["--"] :]
    if not command:
        raise NxrtError("give the command to run, as in `nxrt exec -- python app.py`")
    options, name = _options(arguments.option), command[0]
    if not commands.find(name):
        is_there = os.path.dirname(name) and os.path.exists(name)
        _say(f"cannot run {name!r}: {'it is not executable' if is_there else 'no such command'}")
        return _CANNOT_RUN if is_there else _NOT_FOUND
    if flag := _isolating_flag(command):
        _say(f"`python -{flag}` skips nxrt's start-up: drop -{flag}, or call nxrt.enable()")

    # Inside another `nxrt exec`, what this one does not set stays as it is.
    outer = settings.Settings.from_json(os.environ.get(settings.VARIABLE) or "{}")
    capture = outer.capture if arguments.capture is None else _capture_folder(arguments.capture)
    report = outer.report
    if arguments.report:
        descriptor, report = tempfile.mkstemp(".jsonl", "nxrt-report-")
        os.close(descriptor)
        command = supervisor.supervised(command, report)
    start = options.pop("start", outer.start)
    chosen = settings.Settings(outer.options | options, report, capture, start)
    search_path = filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        settings.VARIABLE: chosen.to_json(),
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    try:
        commands.replace_process(command, environment)
    except OSError as error:
        _say(f"cannot run {name!r}: {error.strerror}")
        return _CANNOT_RUN


def _options(pairs: list[str]) -> dict[str, str]:
    if odd := [pair for pair in pairs if "=" not in pair]:
        raise NxrtError(f"the option {odd[0]!r} must read KEY=VALUE")
    options = dict(pair.split("=", 1) for pair in pairs)
    if options and options != {"start": "background"}:
        from nxrt.options import Options, starts_in_background  # It imports NumPy.

        starts_in_background(options.get("start", "blocking"))
        Options.parse({key: value for key, value in options.items() if key != "start"})
    return options


def _say(message: str) -> None:
    print(f"nxrt: {supervisor.printable(message)}", file=sys.stderr, flush=True)


def _isolating_flag(command: list[str]) -> str | None:
    """The option with which a Python command ignores PYTHONPATH or `sitecustomize`, if any."""
    if not re.fullmatch(r"(?i)py(thon)?w?[\d.]*t?(\.exe)?", os.path.basename(command[0])):
        return None
    words = iter(command[1:])
    for word in words:
        if found := re.match(r"-[bBdiOPqsuvx]*([IES])", word):
            return found[1]
        if word in ("-W", "-X"):
            next(words, None)
        elif not re.fullmatch(r"-[bBdiOPqsuvx]+|-[WX].+|-3[\d.]*", word):
            break  # The rest is the program's.
    return None


def _capture_folder(name: str) -> str:
    folder = Path(long_path(Path(name).absolute()))
    if not name or (folder.exists() and not folder.is_dir()):
        raise NxrtError(f"--capture needs a folder, which {name!r} is not")
    make_private_folder(folder)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise NxrtError(f"cannot write to the folder {name!r}")
    return str(folder)
