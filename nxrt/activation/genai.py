"""The adapter for onnxruntime-genai, which creates its sessions in C++, on its own copy of ORT.

A `Model` is made from a `Config` that also names nxrt. That comes after any GPU, and the CPU
provider is implicitly last. The package's own `Config` must not change, and can be neither read
nor copied: so the calls that build it are recorded, and then repeated on a new one.
"""

from __future__ import annotations

import functools
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnxruntime_genai as og

from nxrt.activation import settings
from nxrt.activation.capture import Capture, reporting_failure
from nxrt.activation.outcomes import Outcome
from nxrt.ep import sessions
from nxrt.errors import NxrtError
from nxrt.system.forks import delaying_forks

_Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
_Recipes = weakref.WeakKeyDictionary[Any, list[_Call]]
"""For each `Config`: the call that made it, and those of its methods since."""

_captures: weakref.WeakKeyDictionary[Any, tuple[Capture, str]] = weakref.WeakKeyDictionary()
"""For each `Model` and its generators: the capture of the decoder, and the decoder's path."""


def replacements() -> Iterator[tuple[Any, str, Any]]:
    # New each time that nxrt is turned on: what was done to a `Config` meanwhile is unknown.
    recipes: _Recipes = weakref.WeakKeyDictionary()
    for name, member in vars(og.Config).items():
        if callable(member) and (name == "__init__" or not name.startswith("_")):
            yield og.Config, name, _recording(name, member, recipes)
    yield og.Model, "__init__", _serving(og.Model.__init__, recipes)
    if (chosen := settings.current()) and chosen.capture:
        yield og.Generator, "__init__", _inheriting_capture(og.Generator.__init__)
        yield og.Generator, "append_tokens", _capturing(og.Generator.append_tokens)


def _recording(name: str, member: Any, recipes: _Recipes) -> Any:
    def make(*arguments: Any, **named: Any) -> Any:
        config = member(*arguments, **named)
        recipes[config] = [(member, arguments, named)]
        return config

    def call(config: Any, *arguments: Any, **named: Any) -> Any:
        result = member(config, *arguments, **named)
        if name == "__init__":
            recipes[config] = [(og.Config, arguments, named)]
        elif config in recipes:
            recipes[config].append((member, arguments, named))
        return result

    is_static = isinstance(member, staticmethod)
    return staticmethod(make) if is_static else functools.wraps(member)(call)


def _serving(create: Callable[..., None], recipes: _Recipes) -> Any:
    @functools.wraps(create)
    def create_with_nxrt(model: Any, given: Any, *rest: Any) -> None:
        chosen = settings.current()
        if chosen is None or rest or not isinstance(given, str | og.Config):
            return create(model, given, *rest)
        calls = [(og.Config, (given,), {})] if isinstance(given, str) else recipes.get(given, [])
        folder = next((x for _, args, named in calls for x in (*args, *named.values())), None)
        outcome = Outcome(str(folder or "a model of onnxruntime-genai"), chosen)
        try:
            with delaying_forks(), sessions.new_providers() as made:
                create(model, _config_with_nxrt(calls, chosen.options))
                outcome.served(made)
        except Exception as error:
            cause: str | None = str(error)
        else:
            cause = None
        if cause is not None:
            create(model, given)
            outcome.left_to_ort(cause)
        if chosen.capture and folder:
            _capture_files(model, Path(folder), chosen.capture)
        return None

    return create_with_nxrt


def _config_with_nxrt(calls: list[_Call], options: Mapping[str, str]) -> Any:
    if not calls:
        raise NxrtError("its Config was made before nxrt was enabled")
    try:
        og.register_execution_provider_library("nxrt.enable", sessions.get_library_path())
    except RuntimeError as error:
        if "already registered" not in str(error):
            raise
    (make, arguments, named), *changes = calls
    config = make(*arguments, **named)
    for change, arguments, named in changes:
        change(config, *arguments, **named)
    config.append_provider(sessions.get_ep_name())
    for key, value in options.items():
        config.set_provider_option(sessions.get_ep_name(), key, value)
    return config


def _capture_files(model: Any, folder: Path, target: str) -> None:
    with reporting_failure(str(folder)):
        parts = json.loads((folder / "genai_config.json").read_bytes())["model"]
        for role, part in parts.items():
            if isinstance(part, dict) and "filename" in part:
                path = os.path.abspath(folder / part["filename"])
                capture = Capture(target, path, path)
                if role == "decoder":
                    _captures[model] = capture, path


def _inheriting_capture(create: Callable[..., None]) -> Any:
    @functools.wraps(create)
    def create_generator(generator: Any, model: Any, *rest: Any) -> None:
        create(generator, model, *rest)
        if model in _captures:
            _captures[generator] = _captures[model]

    return create_generator


def _capturing(append: Callable[..., None]) -> Any:
    """`append_tokens` runs the decoder on a prompt, and the generator keeps that run's inputs."""

    @functools.wraps(append)
    def append_tokens(generator: Any, *arguments: Any) -> None:
        append(generator, *arguments)
        capture, path = _captures.get(generator, (None, ""))
        if capture and capture.wants_inputs:
            import onnx

            with reporting_failure(path):
                names = [x.name for x in onnx.load(path, load_external_data=False).graph.input]
                capture.save_inputs({name: generator.get_input(name) for name in names})

    return append_tokens
