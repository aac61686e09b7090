"""One function for each command. It gives a report, and whether all went well."""

from __future__ import annotations

import itertools
import os
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import numpy as np

import nxrt
from nxrt.jit import store
from nxrt.options import check_session_options
from nxrt.tools import feeds as feeding
from nxrt.tools import operators
from nxrt.tools.cli import files
from nxrt.tools.cli.doctor import examine
from nxrt.tools.models import (
    InputError,
    check_name,
    claimed_nodes,
    model_name,
    opening,
    session_options,
)
from nxrt.tools.report.base import Plain, Report
from nxrt.tools.report.document import Block, Heading, Table, Text
from nxrt.tools.report.wording import byte_size, clip, counted, type_text

Outcome = tuple[Report, bool]

_VALUES_SHOWN = 6


def explain(arguments: Namespace) -> Outcome:
    found = nxrt.explain(arguments.model, dims=_dims(arguments), **_options(arguments))
    if not arguments.steps or arguments.json or arguments.save:
        return found, not found.failure
    blocks = list(found._blocks(graphical=False))
    for partition in found.partitions:
        blocks += [Heading(partition._title), *partition._blocks(graphical=False)]
    return Plain(found._title, blocks, found.to_dict()), not found.failure


def run(arguments: Namespace) -> Outcome:
    feeds, settings = _feeds(arguments), session_options(arguments.threads or 0)
    with opening(arguments.model):
        session = nxrt.session(arguments.model, settings, **_options(arguments))
    inputs = feeding.complete(session, feeds, _dims(arguments))
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, inputs.run(session), strict=True))
    if arguments.output:
        files.write_outputs(arguments.output, outputs)
    described = [
        {"name": name, "type": type_text(value), "first_values": _first_values(value)}
        for name, value in outputs.items()
    ]
    rows = [[name, type_text(value), _preview(value)] for name, value in outputs.items()]
    claimed, total = claimed_nodes(session)
    blocks: list[Block] = [
        Table(("Output", "Type", "Values"), rows),
        Text(f"nxrt ran {claimed:,} of {counted(total, 'node')}. Inputs: {inputs}.", "faint"),
    ]
    data = {"inputs": str(inputs), "claimed": claimed, "nodes": total, "outputs": described}
    return Plain(f"Outputs of {model_name(arguments.model)}", blocks, data), True


def check(arguments: Namespace) -> Outcome:
    found = nxrt.check(
        arguments.model,
        _feeds(arguments),
        dims=_dims(arguments),
        tolerance=arguments.tolerance,
        **_options(arguments),
    )
    return found, found.ok


def bench(arguments: Namespace) -> Outcome:
    found = nxrt.bench(
        arguments.model,
        _feeds(arguments) or None,
        dims=dict(arguments.dim) or None,
        shapes=arguments.shape or None,
        dtypes=arguments.dtype or "float32",
        attributes=dict(arguments.attribute) or None,
        opset=arguments.opset,
        threads=arguments.threads,
        engines=arguments.engine or None,
        seconds=arguments.seconds,
        **_options(arguments),
    )
    return found, not any(row["failure"] for row in found.rows)


def profile(arguments: Namespace) -> Outcome:
    found = nxrt.profile(
        arguments.model,
        _feeds(arguments),
        dims=_dims(arguments),
        threads=arguments.threads,
        runs=arguments.runs,
        **_options(arguments),
    )
    if arguments.trace:
        found.save_trace(arguments.trace)
    return found, True


def compile(arguments: Namespace) -> Outcome:
    options = {"cpu": arguments.cpu, "embed": arguments.embed, **_options(arguments)}
    check_name(os.path.abspath(arguments.output))
    given, dims = files.read_samples(arguments.input), _dims(arguments)
    samples = [
        lambda session, feeds=feeds: feeding.complete(session, feeds, dims).values
        for feeds in given or [{}] * bool(dims)
    ]
    with opening(arguments.model):
        paths = nxrt.compile(arguments.model, arguments.output, samples=samples, **options)
    found = nxrt.compatibility(paths[0])
    sizes = {str(path): path.stat().st_size for path in paths}
    table = Table(("File", ">Size"), [[path, byte_size(size)] for path, size in sizes.items()])
    data = {"files": [{"path": path, "bytes": size} for path, size in sizes.items()]}
    blocks: list[Block] = [table, Text(f"On this machine, {found}.", "faint")]
    return Plain(f"Compiled {model_name(arguments.model)}", blocks, data | asdict(found)), True


def ops(arguments: Namespace) -> Outcome:
    rows, names = operators.table(), {name.lower() for name in arguments.names}
    if unknown := names.difference(*({x.name.lower(), x.op_type.lower()} for x in rows)):
        raise InputError(f"nxrt knows no op {min(unknown)!r}: `nxrt ops` lists those it supports")
    if names:
        rows = [row for row in rows if names & {row.name.lower(), row.op_type.lower()}]
    else:
        rows = [row for row in rows if bool(row.declined) == arguments.declined]
    cells = [
        [x.name, ", ".join(map(str, x.versions)), x.declined or operators.describe_types(x.dtypes)]
        for x in rows
    ]
    table = Table(("Op", "Versions", "Types, or why it is declined"), cells)
    succeeded = not (names and any(row.declined for row in rows))
    return Plain(counted(len(rows), "op"), [table], {"ops": list(map(asdict, rows))}), succeeded


def cache(arguments: Namespace) -> Outcome:
    clears = arguments.action == "clear"
    found = store.clear() if clears else store.summary()
    held = f"{counted(found.entries, 'file')}, {byte_size(found.bytes)}"
    line = f"Deleted {held}." if clears else f"{held} of at most {byte_size(found.limit_bytes)}."
    data = asdict(found) | {"folder": str(found.folder), "cleared": clears}
    return Plain(f"Kernel cache in {found.folder}", [Text(line)], data), True


class _Key(Plain):
    def _drawn(self, encoding: str) -> Any:
        """The key alone, so that `NXRT_TRUSTED_KEYS=$(nxrt key)` works."""
        return self.data["public_key"]


def key(arguments: Namespace) -> Outcome:
    public = nxrt.public_key()
    return _Key("Your public key", [Text(public)], {"public_key": public}), True


def doctor(arguments: Namespace) -> Outcome:
    findings = examine()
    rows = [[x.subject, x.status, x.detail] for x in findings]
    is_well = all(finding.status != "broken" for finding in findings)
    data = {"ok": is_well, "findings": list(map(asdict, findings))}
    return Plain(f"nxrt {nxrt.__version__}", [Table(("Part", "State", ""), rows)], data), is_well


def _options(arguments: Namespace) -> dict[str, Any]:
    options = dict(arguments.option)
    # Checked here, or a key could be taken for one of the tool's own parameters.
    check_session_options(options)
    return options | ({"strict": True} if arguments.strict else {})


def _feeds(arguments: Namespace) -> dict[Any, Any]:
    return files.read_inputs(arguments.input)


def _dims(arguments: Namespace) -> dict[str, int]:
    for name, sizes in arguments.dim:
        if len(sizes) > 1:
            raise InputError(f"--dim {name} takes one size here: only `nxrt bench` sweeps")
    return {name: size for name, [size] in arguments.dim}


def _first_values(value: object) -> Any:
    """The start of a tensor, of each of a sequence's first items, or of a map."""
    if isinstance(value, dict):
        return dict(itertools.islice(value.items(), _VALUES_SHOWN))
    if isinstance(value, list):
        return list(map(_first_values, value[:_VALUES_SHOWN]))
    return value.flat[:_VALUES_SHOWN].tolist() if isinstance(value, np.ndarray) else value


def _preview(value: object) -> str:
    if isinstance(value, list):
        return f"[{_preview(value[0])}]" + ", …" * (len(value) > 1) if value else ""
    if isinstance(value, dict):
        texts = [f"{key!r}: {_preview(x)}" for key, x in _first_values(value).items()]
        return ", ".join(texts) + ", …" * (len(value) > _VALUES_SHOWN)
    if isinstance(value, np.ndarray):
        return " ".join(map(_preview, _first_values(value))) + " …" * (value.size > _VALUES_SHOWN)
    return f"{value:.5g}" if isinstance(value, float) else clip(repr(value), 80)
