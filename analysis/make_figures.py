"""The same as `prseg figures`."""

import sys

from prseg.cli import main

if __name__ == "__main__":
    main(["figures", *sys.argv[1:]])
