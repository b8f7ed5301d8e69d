"""`python -m crispseg` is the `crispseg` command."""

import sys

from crispseg.cli.app import main

if __name__ == "__main__":
    sys.exit(main())
