"""`python train.py ARGS` is `detection train ARGS`."""

import sys

from detection.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
