"""The `nxrt` command, which `python -m nxrt` runs too."""

import sys

from nxrt.activation import command


def main() -> int:
    # `exec` starts other programs, and must not make them wait for NumPy and the compiler.
    if sys.argv[1:2] == ["exec"]:
        return command.main(sys.argv[2:])
    from nxrt.tools import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
