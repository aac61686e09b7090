"""Downloads the wheels that a machine with no network may lack, as many as can be taken along."""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from scripts.validate_cuda import ROOT, requirements

MIB = 1 << 20
_ROOM_TO_EDIT = 2 * MIB
_GLIBC_MINORS = range(17, 29)


def download(wanted: Sequence[Requirement], python: str, processor: str, folder: Path) -> None:
    """With all that they depend on."""
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python}", f"--dest={folder}"]
    command += [f"--platform={system}_{processor}" for system in systems]
    if subprocess.call([*command, *map(str, wanted)]):
        sys.exit(f"pip could not download the wheels for Python {python} on {processor}")


def tree_bytes() -> int:
    """The size of the files that git tracks or does not ignore."""
    command = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def recompress(wheel: Path) -> None:
    """With LZMA, which saves up to a third. Python's zipfile reads that."""
    print(f"recompressing {wheel.name}", flush=True)
    smaller = wheel.with_suffix(".tmp")
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(smaller, "w") as new:
        for member in old.infolist():
            new.writestr(member, old.read(member), zipfile.ZIP_LZMA)
    smaller.replace(wheel)


def keep(downloads: Path, folder: Path, pinned: Collection[str], room: int) -> dict[str, str]:
    """Replaces the wheels in `folder` with those that fit, and gives the reasons for the others.

    Pinned packages come first, since a machine is likeliest to have them in another version.
    The rest come smallest first.
    """
    wheels = {parse_wheel_filename(x.name)[0]: x for x in downloads.glob("*.whl")}
    sizes, left_out = {name: x.stat().st_size for name, x in wheels.items()}, {}
    worth_recompressing = room / 64 if sum(sizes.values()) > room else math.inf
    folder.mkdir(exist_ok=True)
    earlier = {x.name: x for x in folder.glob("*.whl")}
    for name in sorted(wheels, key=lambda name: (name not in pinned, sizes[name])):
        wheel = earlier.pop(wheels[name].name, wheels[name])
        if worth_recompressing < sizes[name] <= min(wheel.stat().st_size, 2 * room):
            recompress(wheel)
        if (size := wheel.stat().st_size) <= room:
            shutil.move(wheel, folder / wheel.name)
            room -= size
        else:
            wheel.unlink()
            left_out[name] = (
                f"its wheel takes {size / MIB:.1f} MiB, and the limit left {room / MIB:.1f} MiB"
            )
    for stale in earlier.values():
        stale.unlink()
    (folder / requirements.LEFT_OUT).write_text(json.dumps(left_out, indent=1))
    return left_out


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--python", required=True, help="that machine's version, such as 3.12")
    parser.add_argument("--processor", default="x86_64", help="default: %(default)s")
    parser.add_argument(
        "--limit", type=float, default=64, help="MiB for the tree and the wheels (%(default)s)"
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        type=Requirement,
        metavar="REQUIREMENT",
        help="one more that the validation is to meet, such as 'cuda-bindings>=13.5'",
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        type=canonicalize_name,
        metavar="NAME",
        help="a package that the machine has, which leaves room for others",
    )
    chosen, tree = parser.parse_args(), tree_bytes()
    if not (room := chosen.limit * MIB - tree - _ROOM_TO_EDIT) > 0:
        parser.error(f"the tree takes {tree / MIB:.1f} MiB, which leaves no room for wheels")
    wanted = requirements.of_nxrt() + requirements.of_gpu_checks()
    pinned = [x for x in wanted if any(y.operator in ("<", "==") for y in x.specifier)]
    with tempfile.TemporaryDirectory() as downloads:
        download(wanted + chosen.also, chosen.python, chosen.processor, Path(downloads))
        for wheel in Path(downloads).glob("*.whl"):
            if parse_wheel_filename(wheel.name)[0] in chosen.without:
                wheel.unlink()
        names = {canonicalize_name(x.name) for x in pinned + chosen.also}
        left_out = keep(Path(downloads), requirements.WHEELS, names, room)
    requirements.ADDED.write_text("".join(f"{x}\n" for x in chosen.also))
    for name, reason in left_out.items():
        print(f"the machine must have {name}: {reason}")
    sizes = [x.stat().st_size for x in requirements.WHEELS.glob("*.whl")]
    print(
        f"{len(sizes)} wheels are in {requirements.WHEELS}. With the tree, they take "
        f"{(sum(sizes) + tree) / MIB:.1f} of {chosen.limit:g} MiB."
    )


if __name__ == "__main__":
    main()
