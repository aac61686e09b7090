"""The engines under test. To add one, subclass `Engine` and list it in `ENGINES`.

An engine is pickled to its worker, and imports its libraries only there.
"""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, ClassVar

from numpy.typing import NDArray

from nxrt import custom_ops
from nxrt.ep import sessions

Feeds = Mapping[str, NDArray[Any]]
Outputs = Sequence[NDArray[Any]]


@dataclass(frozen=True)
class Session:
    """A loaded model. `claimed` is the share of its nodes that nxrt runs, or None for others."""

    run: Callable[[Feeds], Outputs]
    claimed: float | None = None
    outputs: Callable[[Any], Outputs] = list
    """Converts what `run` returns. That is not timed."""


@dataclass(frozen=True)
class Engine(ABC):
    name: ClassVar[str]
    package: ClassVar[str]
    options: Mapping[str, str] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the user-defined ops too, which register themselves in the worker."""
        return {"_user_ops": list(custom_ops.defined().values()), **vars(self)}

    @property
    def label(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    @property
    def installed(self) -> bool:
        return find_spec(self.package) is not None

    def environment(self, threads: int) -> dict[str, str]:
        """Variables to set for its worker."""
        return {}

    def import_libraries(self) -> None:
        """Imports the engine ahead of `load`, so that its import is not charged to the model."""
        importlib.import_module(self.package)

    @abstractmethod
    def load(self, path: str, threads: int) -> Session: ...

    def compiled(self) -> bool:
        """Whether this process compiled code that the next one will find in a cache."""
        return False


class Ort(Engine):
    """ORT's CPU provider with its default optimisations. Options are session config entries."""

    name = "ort"
    package = "onnxruntime"

    def load(self, path: str, threads: int) -> Session:
        session = sessions.reference_session(path, _session_options(threads, self.options))
        return Session(lambda feeds: session.run(None, feeds))


@dataclass(frozen=True)
class Nxrt(Engine):
    """This provider. Options are provider options, `device` and `strict`."""

    name = "nxrt"
    package = "onnxruntime"
    definition: Any = None
    """A decorated function that this engine alone uses."""
    defines: str | None = None
    """The op that `definition` stands for, as `domain.type`, if not its own."""

    def import_libraries(self) -> None:
        import llvmlite.binding as llvm

        if self.defines:
            self.definition._define_as(*self.defines.rpartition(".")[::2])
        super().import_libraries()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()

    def load(self, path: str, threads: int) -> Session:
        keywords: dict[str, Any] = dict(self.options)
        strict = str(keywords.pop("strict", "0")).lower() in ("1", "true")
        options = _session_options(threads, {"session.record_ep_graph_assignment_info": "1"})
        session = sessions.session(path, options, strict=strict, **keywords)
        # After a failed run, Python would move the session to ORT's provider and time that.
        session.disable_fallback()
        claimed = claimed_share(session, sessions.get_ep_name())
        return Session(lambda feeds: session.run(None, feeds), claimed)

    def compiled(self) -> bool:
        return not {"numba", "nxrt.jit.workers"}.isdisjoint(sys.modules)


class OpenVino(Engine):
    """OpenVINO on the CPU, in float32. Options are its properties."""

    name = "openvino"
    package = "openvino"

    def import_libraries(self) -> None:
        # Importing openvino sends a usage event, unless its telemetry package fails to import.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        super().import_libraries()

    def load(self, path: str, threads: int) -> Session:
        import openvino

        properties = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "PERFORMANCE_HINT": "LATENCY",
            **self.options,
        }
        request = openvino.Core().compile_model(path, "CPU", properties).create_infer_request()
        return Session(
            lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
        )


ENGINES: dict[str, Callable[[Mapping[str, str]], Engine]] = {
    Ort.name: Ort,
    Nxrt.name: Nxrt,
    OpenVino.name: OpenVino,
}


def parse_engine(text: str) -> Engine:
    """Reads `NAME` or `NAME:KEY=VALUE,KEY=VALUE`."""
    name, _, listed = text.partition(":")
    if name not in ENGINES:
        raise ValueError(
            f"unknown engine {name!r}; choose from {', '.join(ENGINES)}, or give a function"
        )
    options = {}
    for option in filter(None, listed.split(",")):
        key, equals, value = option.partition("=")
        if not (key and equals):
            raise ValueError(f"engine option {option!r} must read KEY=VALUE")
        options[key] = value
    return ENGINES[name](options)


def claimed_share(session: Any, provider: str) -> float:
    """The share of nodes that ORT gave to `provider`, in a session that records its assignment."""
    parts = session.get_provider_graph_assignment_info()
    total = sum(len(part.get_nodes()) for part in parts)
    claimed = sum(len(part.get_nodes()) for part in parts if part.ep_name == provider)
    return claimed / total if total else 0.0


def _session_options(threads: int, entries: Mapping[str, str]) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options
