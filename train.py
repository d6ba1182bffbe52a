"""The same as `dalideg train`."""

import sys

from dalideg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
