"""`python -m mpicoll` is the `mpicoll` command."""

import sys

from mpicoll._cli import main

if __name__ == "__main__":
    sys.exit(main())
