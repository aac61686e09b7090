"""`python -m nxrt` is the `nxrt` command."""

import sys

from nxrt.tools.cli import main

sys.exit(main())
