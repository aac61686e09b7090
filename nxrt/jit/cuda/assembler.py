"""Turns PTX into machine code, with an nvJitLink that may be older than the NVVM that wrote it."""

from __future__ import annotations

import re

from cuda.bindings import nvjitlink

from nxrt.errors import NxrtError


class _Refusal(Exception):
    """Its text is nvJitLink's log."""


def assemble(text: str, capability: tuple[int, int]) -> bytes:
    """NVVM labels PTX with its own version, whatever instructions it uses.

    So the label is lowered for an nvJitLink that asks for it, which still checks each instruction.
    """
    architecture = "sm_{}{}".format(*capability)
    try:
        try:
            return _link(text, architecture)
        except _Refusal as refusal:
            if not (known := re.search(r"current version is '([\d.]+)'", str(refusal))):
                raise
        return _link(re.sub(r"(?m)^\.version .*", f".version {known[1]}", text), architecture)
    except _Refusal as refusal:
        raise NxrtError(_explained(str(refusal), text, architecture)) from None


def _link(text: str, architecture: str) -> bytes:
    try:
        linker = nvjitlink.create(1, [f"-arch={architecture}"])
    except nvjitlink.nvJitLinkError as error:
        raise _Refusal(error) from None
    try:
        data = text.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "nxrt")
        nvjitlink.complete(linker)
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker) + 1)
        nvjitlink.get_error_log(linker, log)
        raise _Refusal(log.decode(errors="replace").strip("\0\n") or error) from None
    finally:
        nvjitlink.destroy(linker)
    return bytes(image)


def _explained(log: str, text: str, architecture: str) -> str:
    major, minor = nvjitlink.version()
    package = "nvidia-nvjitlink" + "-cu12" * (major == 12)
    problem = f"{package} {major}.{minor} cannot assemble a kernel for {architecture}"
    nvvm = re.search(r"Cuda compilation tools, release (\d+)\.(\d+)", text)
    if nvvm is None or (int(nvvm[1]), int(nvvm[2])) <= (major, minor):
        return f"{problem}. If the GPU is newer than that, run `pip install -U {package}`. {log}"
    release = f"{nvvm[1]}.{nvvm[2]}"
    writer, wanted = (
        ("nvidia-cuda-nvcc-cu12", package)
        if nvvm[1] == "12"
        else ("nvidia-nvvm", "nvidia-nvjitlink")
    )
    return (
        f"{problem}, and is older than {writer} {release}: "
        f"run `pip install '{wanted}>={release}'`. {log}"
    )
