"""Prints the seconds from an image file to its detections, with the code of a given checkout."""

import argparse
import json
import sys
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("model")
    parser.add_argument("images", nargs="+")
    args = parser.parse_args()
    sys.path[0] = args.checkout
    import detection

    predictor = detection.load(args.model)
    predictor.predict(args.images[: predictor.batch_size])
    started = time.monotonic()
    predictor.predict(args.images)
    print(json.dumps({"seconds": (time.monotonic() - started) / len(args.images)}))


if __name__ == "__main__":
    main()
