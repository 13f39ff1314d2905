"""`python train.py ARGS` is `detection train ARGS`."""

import sys

if __name__ == "__main__":
    try:
        from detection.cli import main
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(main(["train", *sys.argv[1:]]))
