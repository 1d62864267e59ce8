"""The same as `prseg tables`."""

import sys

from prseg.cli import main

if __name__ == "__main__":
    main(["tables", *sys.argv[1:]])
