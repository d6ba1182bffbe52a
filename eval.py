"""The same as `dalideg eval`."""

import sys

from dalideg.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
