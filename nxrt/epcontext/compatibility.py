"""The compatibility string of a compiled model, and what it means on this machine."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal
from urllib.parse import quote, unquote

from nxrt import custom_ops, target
from nxrt._version import VERSION
from nxrt.epcontext import keys
from nxrt.epcontext.archive import FORMAT, newer_format
from nxrt.errors import Decline, NxrtError
from nxrt.geometry import architecture
from nxrt.graph import Graph
from nxrt.jit import sources

PREFIX = "nxrt;"
_OPTIONAL = "system", "gpu", "user", "variants", "digest", "key", "signature"
_AGAIN = "so it is compiled again at each load"
_CORES_SPREAD = 4
"""A program has several items for each core, so it scales to this many times its `cores`."""

VARIANTS = {
    "missing": "part of it has no code until a run gives the value of an input, such as axes, so "
    "its first run compiles. Compile it with samples",
    "untried": "It was compiled without samples, so a run may still compile, if an input is empty "
    "or breaks what the code assumes of shapes",
    "sampled": "It holds code for its samples, and a run compiles if its inputs differ from theirs "
    "in structure, as other axes do",
    "tried": "Its samples compile nothing. Only a run whose inputs differ from theirs in "
    "structure, as an empty one does, may compile",
    "": "",
}
"""What each value of the field `variants` says about runs that compile, worst first."""

Verdict = Literal["optimal", "prefer_recompilation", "unsupported", "not_applicable"]


@dataclass(frozen=True)
class Compatibility:
    """Whether a compiled model suits this machine."""

    verdict: Verdict
    reason: str

    def __str__(self) -> str:
        return f"{self.verdict.replace('_', ' ')}: {self.reason}"


@dataclass(frozen=True)
class Info:
    """The fields of the string, which is `nxrt;format=1;release=...;cpu=...` and so on."""

    release: str
    cpu: str
    cores: int
    code: str
    """The digest of everything that the stored code depends on."""
    needs: tuple[str, ...] = ()
    """The ops, as `domain::type`, whose code is not nxrt's own."""
    digest: str = ""
    """The archive's hash. In an unsigned model it is empty, as are `key` and `signature`."""
    key: str = ""
    signature: str = ""
    """The Ed25519 signature of all the other fields."""
    user: str = ""
    """The digest of the definitions of `needs`, if the archive holds their code."""
    variants: str = ""
    """A key of `VARIANTS`. Empty if all sizes are fixed, so that one program serves every run."""
    system: str = ""
    """The operating system that the code is for. Older releases do not name one."""
    gpu: str = ""
    """The architecture of the kernels, if they are a GPU's. `cpu` is then the executor's level."""

    def __str__(self) -> str:
        needs = ",".join(quote(name, ":", errors="surrogateescape") for name in self.needs)
        built = f"release={self.release};cpu={self.cpu};cores={self.cores};code={self.code}"
        optional = ((name, getattr(self, name)) for name in _OPTIONAL)
        rest = "".join(f";{name}={value}" for name, value in optional if value)
        return f"{PREFIX}format={FORMAT};{built};needs={needs}{rest}"

    @classmethod
    def parse(cls, text: str) -> Info:
        """Unknown fields are ignored, so that a later release may add some."""
        fields = dict(field.partition("=")[::2] for field in text.split(";")[1:])
        number, cores = _number(fields.get("format", "")), _number(fields.get("cores", ""))
        if number > FORMAT:
            raise NxrtError(newer_format(number))
        if not (number and cores) or not fields.keys() >= {"release", "cpu", "code", "needs"}:
            raise NxrtError("its compatibility string is damaged. Compile the source model again")
        names = filter(None, fields["needs"].split(","))
        needs = tuple(unquote(name, errors="surrogateescape") for name in names)
        rest = {name: fields.get(name, "") for name in _OPTIONAL}
        return cls(fields["release"], fields["cpu"], cores, fields["code"], needs, **rest)

    @classmethod
    def here(cls, cpu: target.Target, needs: Iterable[str], holds_users: bool = False) -> Info:
        needs = tuple(sorted(set(needs)))
        user = _definitions_digest(needs) if holds_users else ""
        system = cpu.abi.system
        return cls(VERSION, cpu.name, cpu.cores, code_digest(), needs, user=user, system=system)

    def signed(self, digest: str) -> Info:
        """A copy, signed with the user's key. If there is no key, it warns and stays unsigned."""
        try:
            key = keys.private_key()
        except NxrtError as error:
            logging.getLogger("nxrt").warning(
                "The compiled model is not signed, so each load will compile it again: %s", error
            )
            return self
        info = replace(self, digest=digest, key=keys.public_text(key))
        return replace(info, signature=key.sign(info._message()).hex())

    def _message(self) -> bytes:
        return str(replace(self, signature="")).encode(errors="surrogatepass")

    def distrust(self) -> str | None:
        """Why the signature is missing, invalid or untrusted. None if it is good."""
        if not (self.digest and self.key and self.signature):
            return "it is not signed"
        if not keys.is_signed(self._message(), self.signature, self.key):
            return "its signature is not valid"
        if objection := keys.distrust(self.key):
            return f"it is signed by the key {self.key}, which {objection}"
        return None

    @property
    def usable_target(self) -> target.Target | None:
        """What the stored code was built for, if it may run in this process."""
        levels = {(level.name, level.abi.system): level for level in executable_levels()}
        return levels.get((self.cpu, self.system)) if self.code == code_digest() else None


def _number(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0


def code_digest() -> str:
    """A hash of nxrt's source, and of the guard-page mode, which changes programs too."""
    return sources.package_digest(os.environ.get("NXRT_GUARD_PAGES", ""))[:32]


def executable_levels() -> list[target.Target]:
    """The CPU levels whose code may run here, best first. `NXRT_CPU` sets a ceiling."""
    best, levels = target.host(), target.runnable()
    return [best, *levels[[level.name for level in levels].index(best.name) + 1 :]]


def user_ops(graph: Graph) -> set[str]:
    """The ops in the graph that are now defined outside nxrt."""
    nodes = [node for each in graph.all_graphs() for node in each.nodes]
    found = {f"{node.domain}::{node.op_type}" for node in nodes if node.user_lowering}
    if "nxrt.ops.registry" not in sys.modules:
        return found
    from nxrt.ops import registry

    for node in {(node.domain, node.op_type, node.version): node for node in nodes}.values():
        try:
            if not _is_built_in(registry.find(node).function):
                found.add(f"{node.domain}::{node.op_type}")
        except Decline:
            continue
    return found


def _is_built_in(function: object) -> bool:
    function = getattr(function, "func", function)  # A partial names no module of its own.
    return function.__module__.startswith("nxrt.ops.")


def _is_defined(need: str) -> bool:
    domain, _, op_type = need.rpartition("::")
    if (domain, op_type) in custom_ops.defined():
        return True
    from nxrt.ops import registry

    return not all(_is_built_in(op.function) for op in registry.OPS.get((domain, op_type), []))


def _definitions_digest(needs: Iterable[str]) -> str:
    """Empty unless each of the ops has a definition whose code can be stored."""
    defined = {"::".join(key): op for key, op in custom_ops.defined().items()}
    digests = [defined[need]._digest() if need in defined else "" for need in needs]
    if not (digests and all(digests)):
        return ""
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:32]


def _names(needs: Iterable[str]) -> str:
    return ", ".join(need.removeprefix("::") for need in needs)


def judge(
    text: str,
    distrust: Callable[[Info], str | None] = Info.distrust,
    gpus: Collection[str] | None = None,
) -> Compatibility:
    """`gpus` are the architectures that the model may run on: by default, this machine's."""
    if not text.startswith(PREFIX):
        return Compatibility("not_applicable", "it was not compiled by nxrt")
    try:
        info, best = Info.parse(text), target.host()
    except NxrtError as error:
        return Compatibility("unsupported", str(error))
    if missing := [need for need in info.needs if not _is_defined(need)]:
        return Compatibility(
            "unsupported",
            f"it needs user-defined code for {_names(missing)}, which this process lacks. "
            "Import the module or load the plugin that defines it before creating the session",
        )
    if drawback := _other_gpu(info, gpus) or _drawback(info, best, distrust):
        return Compatibility("prefer_recompilation", drawback)
    made_for = info.gpu or info.cpu
    sentences = f"it loads as it is, with code for {made_for}", VARIANTS.get(info.variants)
    return Compatibility("optimal", ". ".join(filter(None, sentences)))


def _other_gpu(info: Info, gpus: Collection[str] | None) -> str | None:
    if not info.gpu:
        return None
    if gpus is None:
        from nxrt.runtime import cuda  # Only a GPU's model needs the driver.

        gpus = [architecture(gpu.capability) for gpu in cuda.devices()]
    if info.gpu in gpus:
        return None
    here = " or ".join(sorted(set(gpus))) or "the CPU"
    return f"it holds code for {info.gpu}, which is not used on {here}, {_AGAIN}"


def _drawback(
    info: Info, best: target.Target, distrust: Callable[[Info], str | None]
) -> str | None:
    if info.system and info.system != best.abi.system:
        return (
            f"it holds code for {info.cpu} on {info.system}, "
            f"which cannot run on {best.abi.system}, {_AGAIN}"
        )
    if info.code != code_digest():
        maker = "another build of nxrt" if info.release == VERSION else f"nxrt {info.release}"
        return f"it holds code from {maker} and this is {VERSION}, {_AGAIN}"
    if info.usable_target is None:
        return f"it holds code for {info.cpu}, which cannot run on {best.name}, {_AGAIN}"
    if cause := distrust(info):
        return f'{cause}, {_AGAIN} unless stored_code="use" vouches for it'
    if info.variants == "missing":
        return VARIANTS["missing"]
    if not info.gpu and info.cpu != best.name:
        return f"it holds code for {info.cpu}, and code for {best.name} would be faster here"
    if not info.gpu and (cores := target.core_count()) > _CORES_SPREAD * info.cores:
        return f"its work is divided for {info.cores} cores, and this machine has {cores}"
    if info.needs and not info.user:
        return f"the user-defined code for {_names(info.needs)} is compiled at each load"
    if info.needs and info.user != _definitions_digest(info.needs):
        return (
            f"its code for {_names(info.needs)} is from another definition, or another release "
            "of Python or NumPy, so the present definition is compiled"
        )
    return None
