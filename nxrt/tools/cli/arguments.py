"""The grammar of the command line."""

from __future__ import annotations

import argparse
import ast
import os
from pathlib import Path
from typing import Any, NoReturn

from nxrt._version import VERSION
from nxrt.activation.command import PURPOSE as EXEC_PURPOSE
from nxrt.system.paths import long_path
from nxrt.tools.report.base import SUFFIXES
from nxrt.tools.report.wording import visible

_EPILOGUE = "Exit status: 0 for success, 1 for a mismatch or a failure, 2 for unusable input."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {visible(message)} (see `{self.prog} --help`)\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser("nxrt", description="Runs and inspects ONNX models on nxrt.", epilog=_EPILOGUE)
    top.add_argument("--version", action="version", version=f"nxrt {VERSION}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *groups: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, epilog=_EPILOGUE)
        for add_group in groups:
            add_group(added)
        added.add_argument(
            "--import",
            action="append",
            default=[],
            dest="imports",
            metavar="FILE_OR_MODULE",
            help="first load Python ops or a plugin",
        )
        added.add_argument("--json", action="store_true", help="print JSON")
        added.add_argument(
            "--save", type=_report_path, metavar="FILE", help="also write .html, .json or .txt"
        )
        return added

    commands.add_parser("exec", help=EXEC_PURPOSE)  # It has a parser of its own.
    explain = command("explain", "show what nxrt claims, and why it declines the rest", _model)
    _repeated(explain, ("--dim",), _dimension, "NAME=SIZE", "a size to put into formulas")
    explain.add_argument("--steps", action="store_true", help="list each partition's steps")
    run = command("run", "run a model once", _model, _inputs, _threads)
    run.add_argument("--output", type=_new_file, metavar="FILE.npz", help="save the outputs")
    check = command("check", "compare with ORT, and find the node that differs", _model, _inputs)
    check.add_argument("--tolerance", type=float, help="the largest relative L2 error")
    command("bench", "time a model or an op beside ORT", _model, _inputs, _sweep)
    profile = command("profile", "time each step", _model, _inputs, _threads)
    profile.add_argument("--runs", type=_positive, help="default: about a second's worth")
    profile.add_argument("--trace", type=_new_file, metavar="FILE", help="write a Chrome trace")
    command("compile", "write a model that starts without compiling", _model, _inputs, _compilation)
    ops = command("ops", "list the supported ops")
    ops.add_argument("names", nargs="*", metavar="OP", help="show these, supported or not")
    ops.add_argument("--declined", action="store_true", help="list the other ops instead")
    cache = command("cache", "show or clear the kernel cache")
    cache.add_argument("action", nargs="?", choices=("info", "clear"), default="info")
    command("key", "print the public key that signs your compiled models")
    command("doctor", "test the installation, and say what is missing")
    return top


def _model(to: argparse.ArgumentParser) -> None:
    to.add_argument("model", help="an .onnx file")
    to.add_argument("--strict", action="store_true", help="fail if a node is left to ORT")
    _repeated(to, ("-o", "--option"), _pair, "KEY=VALUE", "an option of nxrt.session")


def _inputs(to: argparse.ArgumentParser) -> None:
    _repeated(to, ("-i", "--input"), str, "[NAME=]FILE", ".npz, .npy, .pb, or a folder of .pb")
    _repeated(to, ("--dim",), _dimension, "NAME=SIZE", "a size for the inputs that are generated")


def _threads(to: argparse.ArgumentParser) -> None:
    to.add_argument("--threads", type=_positive, help="default: one for each core")


def _sweep(to: argparse.ArgumentParser) -> None:
    to.add_argument("--threads", type=_counts, metavar="N[,N]", help="--dim takes lists too")
    to.add_argument("--seconds", type=float, default=1.0, help="for each engine and case")
    _repeated(to, ("--engine",), str, "NAME[:KEY=VALUE]", "or a function, such as numpy.tanh")
    op = to.add_argument_group("to time one op, give its name in place of the model")
    _repeated(op, ("--shape",), _shapes, "8x64[,64x64]", "one case: a shape for each input")
    _repeated(op, ("--dtype",), str, "NAME", "default: float32")
    _repeated(op, ("--attribute",), _attribute, "NAME=VALUE", "such as axis=1 or perm=[1,0]")
    op.add_argument("--opset", type=_positive, default=21)


def _compilation(to: argparse.ArgumentParser) -> None:
    to.add_argument("output", type=_new_file, help="the compiled .onnx file")
    to.add_argument("--cpu", metavar="LEVEL", help="such as x86-64-v3; default: this machine's")
    to.add_argument("--embed", action="store_true", help="put everything in the one file")


def _repeated(to: Any, flags: tuple[str, ...], kind: Any, metavar: str, purpose: str) -> None:
    to.add_argument(*flags, action="append", type=kind, default=[], metavar=metavar, help=purpose)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} must read NAME=VALUE")
    return key, value


def _whole(text: str, least: int = 0) -> int:
    if not (text.strip().isdecimal() and int(text) >= least):
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, {least} or more")
    return int(text)


def _positive(text: str) -> int:
    return _whole(text, least=1)


def _counts(text: str) -> list[int]:
    return [_positive(part) for part in text.split(",")]


def _dimension(text: str) -> tuple[str, list[int]]:
    name, sizes = _pair(text)
    return name, [_whole(size) for size in sizes.split(",")]


def _shapes(text: str) -> list[tuple[int, ...]]:
    return [tuple(map(_whole, shape.split("x"))) if shape else () for shape in text.split(",")]


def _attribute(text: str) -> tuple[str, object]:
    name, value = _pair(text)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _new_file(text: str) -> str:
    """An output path. It is checked here so that a mistake shows before the work is done."""
    path = long_path(text)
    if not (path and os.path.isdir(os.path.dirname(path) or ".")) or os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{text!r} must be a file in a folder that exists")
    return path


def _report_path(text: str) -> str:
    if Path(text).suffix.lower() not in SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in {', '.join(SUFFIXES)}")
    return _new_file(text)
