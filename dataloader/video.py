"""Reads and writes video files, frame by frame."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from configs.errors import InputError
from configs.messages import log

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
_USUAL_RATE = 25.0


class Video:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
        if not self._capture.grab():
            raise InputError(f"{path}: not a video, or cut short. Replace the file or remove it.")
        self.rate = self._capture.get(cv2.CAP_PROP_FPS) or _USUAL_RATE  # frames a second
        self.length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))  # by its header

    def frames(self) -> Iterator[np.ndarray]:
        """uint8 RGB, turned as a player shows them. It can be gone through once."""
        count, (more, frame) = 0, self._capture.retrieve()
        while more:
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            count, (more, frame) = count + 1, self._capture.read()
        self._capture.release()
        if count < 0.98 * self.length - 1:  # the header's figure may be an estimate
            log.warning("%s ends after %d of its %d frames.", self.path, count, self.length)


@contextlib.contextmanager
def writing(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds an RGB frame to an MP4 file."""
    writer = cv2.VideoWriter()

    def add(frame: np.ndarray) -> None:
        # The codec takes even sides only, and would cut off the rest.
        frame = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        codec, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
        if not writer.isOpened() and not writer.open(str(path.resolve()), codec, rate, size):
            raise InputError(f"{path} cannot be written. Give another --out.")
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    try:
        yield add
    finally:
        writer.release()
