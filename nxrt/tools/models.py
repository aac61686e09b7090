"""Opens the models that users hand to the tools, and says plainly what is wrong with one."""

from __future__ import annotations

import codecs
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from nxrt.abi import guard
from nxrt.abi.backend import is_context
from nxrt.compiler.claim.declines import NodeKey, key_of
from nxrt.ep import sessions
from nxrt.ep.bodies import Bodies
from nxrt.epcontext import files
from nxrt.errors import NxrtError
from nxrt.graph import Graph
from nxrt.system.paths import long_path, reachable
from nxrt.tools.report.wording import one_line

if TYPE_CHECKING:
    import onnx
    import onnxruntime as ort

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_BAD_INPUT = re.compile(
    "Load model from|Failed to load model|ORT model verification|tensorprotoutils"
    "|cannot read the initializer|unknown CPU level"
    "|compiled model(?: is damaged| is unsupported|'s side file)"
)
"""Messages that blame the user's file. ORT has no exception class of their own for them."""
_MOST_THREADS = 4096


class InputError(NxrtError, ValueError):
    """A model, a file or an input that a tool cannot use."""


def model_name(model: Model) -> str:
    if isinstance(model, str | os.PathLike):
        return os.path.basename(os.fsdecode(model))
    name = getattr(getattr(model, "graph", None), "name", "")
    return name if name and isinstance(name, str) else "a model"


def model_files(model: Model) -> list[str]:
    return files.files_of(sessions.path_or_bytes(model))


def session_options(threads: int = 0) -> ort.SessionOptions:
    """Options for a tool's session. ORT's log is off, since a tool reports failures itself."""
    import onnxruntime as ort

    if threads > _MOST_THREADS:
        raise InputError(f"threads must be at most {_MOST_THREADS}, not {threads}")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def claimed_nodes(session: Any) -> tuple[int, int]:
    """How many nodes ORT gave to nxrt, and how many there are."""
    parts = session.get_provider_graph_assignment_info()
    counts = [(part.ep_name in sessions.get_ep_names(), len(part.get_nodes())) for part in parts]
    return sum(n for is_ours, n in counts if is_ours), sum(n for _, n in counts)


def check_file(path: str, role: str) -> None:
    try:
        # Opening a pipe may wait for ever, and its first bytes could not be read again.
        if stat.S_ISDIR(mode := os.stat(path).st_mode):  # Windows' `open` would blame permissions.
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(mode):
            raise InputError(f"the {role} {path!r} is not a regular file")
        with open(path, "rb") as file:
            head = file.read(len(_LFS_POINTER))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error  # The same on every system.
        raise InputError(f"cannot read the {role} {path!r}: {cause}") from None
    if head == _LFS_POINTER:
        raise InputError(f"the {role} {path!r} is a Git LFS pointer: run `git lfs pull`")
    if head.startswith(codecs.BOM_UTF16_LE):
        raise InputError(f"the {role} {path!r} was saved as UTF-16, as PowerShell's `>` does")
    if not head:
        raise InputError(f"the {role} {path!r} is empty")


def check_name(path: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in path):
        raise InputError(f"ORT takes only paths in UTF-8, which {path!r} is not")


@contextmanager
def opening(model: Model) -> Iterator[None]:
    """Wraps the creation of a session: a bad model file raises `InputError`, not ORT's error."""
    path = reachable(model) if isinstance(model, str | os.PathLike) else None
    if path is not None:
        check_file(path, "model")
        check_name(path)
    try:
        yield
    except Exception as error:
        if path is not None and not isinstance(error, NxrtError):
            _check_contents(path)
        # ORT's message quotes the model's names, which need not be UTF-8.
        message = str(error)
        if isinstance(error, UnicodeDecodeError):
            message = error.object.decode(errors="replace")
        if _BAD_INPUT.search(message):
            raise InputError(one_line(message)) from None
        raise


def _check_contents(path: str) -> None:
    if (content := Path(path).read_bytes())[4:8] == b"ORTM":
        return
    model = files.parse(content)
    if model is None or not (model.HasField("graph") and model.ir_version):
        raise InputError(f"{path!r} is not an ONNX model, or is cut short") from None
    for place in files.external_data(model):
        name, *extent = (
            place.get("location", ""),
            place.get("offset", "0"),
            place.get("length", "0"),
        )
        is_local = "\0" not in name and not os.path.splitdrive(name)[0]
        if not (is_local and all(x.isascii() and x.isdigit() and len(x) < 20 for x in extent)):
            raise InputError(f"{path!r} describes its external data wrongly: {place}") from None
        weights = long_path(os.path.join(os.path.dirname(path), name))
        if place.get("length") != "0":
            check_file(weights, "weights file")
        if os.path.getsize(weights) < sum(map(int, extent)):
            raise InputError(f"the weights file {weights!r} is cut short") from None


class DryProvider:
    """Claims as the real provider does, but compiles nothing. Its session cannot run.

    `offered` is called with the main graph, and `compiled` with each partition's.
    """

    def __init__(
        self,
        provider: Any,
        compiled: Callable[[Graph], None],
        offered: Callable[[Graph], None] = lambda graph: None,
    ) -> None:
        self.real, self._compiled = provider, compiled
        self._offered = offered
        self._refusal = guard.status_callback(_refuse_to_run, 3)
        self._bodies, self._is_in_body = Bodies(), False
        self.saw_main_graph = False
        self.in_bodies: set[NodeKey] = set()
        """The nodes inside `If`, `Loop` and `Scan`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def claim(self, graph: Graph) -> Any:
        self._is_in_body = graph.is_subgraph
        if graph.is_subgraph:
            self.in_bodies.update(map(key_of, graph.nodes))
        self.saw_main_graph |= not graph.is_subgraph
        groups = self.real.claim(graph := self._bodies.restore(graph))
        if not graph.is_subgraph:
            self._offered(graph)
        return groups

    def compile(self, graphs: Sequence[Graph]) -> list[Any]:
        typed = [self.real.with_types(self._bodies.absorb(graph)) for graph in graphs]
        if stored := [x for x in typed if is_context(x.nodes[0], sessions.get_ep_name())]:
            from nxrt.epcontext.loading import Loader

            loader = Loader(stored, self.real._config)
            typed = [self.real.with_types(loader.source(x)) if x in stored else x for x in typed]
        if self._is_in_body and not stored:
            return [self._bodies.defer(x, self._refusal.address, self._build) for x in typed]
        return list(map(self._build, typed))

    def _build(self, graph: Graph) -> Any:
        self._compiled(graph)
        return SimpleNamespace(compute=self._refusal.address, state=1)


def _refuse_to_run(*_: int) -> None:
    raise NxrtError("this session only describes its model")


def described(model: Model, options: Mapping[str, Any]) -> Any:
    """A session that compiles nothing and cannot run, for asking about the model's inputs."""
    with opening(model), sessions.intercepted(lambda real: DryProvider(real, lambda graph: None)):
        session = sessions.session(model, session_options(threads=1), **options)
    if isinstance(model, str | os.PathLike):
        _check_contents(reachable(model))  # That session read no weights.
    return session
