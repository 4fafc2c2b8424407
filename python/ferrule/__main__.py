"""The `ferrule` command, and `python -m ferrule`."""

import os
import sys

from ferrule._library import prefix


def main() -> None:
    """Becomes the package's own `ferrule` program."""
    os.execv(prefix() / "bin/ferrule", ["ferrule", *sys.argv[1:]])


if __name__ == "__main__":
    main()
