"""The `nxrt` command, which `python -m nxrt` runs too."""

import os
import sys

from nxrt.activation import command


def main() -> int:
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:  # As under pythonw.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    # `exec` starts other programs, and must not make them wait for NumPy and the compiler.
    if sys.argv[1:2] == ["exec"]:
        return command.main(sys.argv[2:])
    from nxrt.tools import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
