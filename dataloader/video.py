"""Reads videos and cameras, and writes videos, frame by frame."""

import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np

from configs.errors import InputError, log

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
_USUAL_RATE = 25.0
_MAX_DENOMINATOR = 1001  # of a frame rate, as in 30000 / 1001


def has_video_suffix(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(SUFFIXES)


class Video:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
        if not self._capture.grab():
            raise InputError(f"{path}: not a video, or cut short. Replace the file or remove it.")
        self.rate = self._capture.get(cv2.CAP_PROP_FPS) or _USUAL_RATE  # frames per second
        self.length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))  # by its header
        self._times: list[float] = []  # of the frames that have been read, in seconds

    def frames(self) -> Generator[np.ndarray, None, None]:
        """uint8 RGB frames, rotated as a player shows them. They can be iterated only once."""
        count, (more, frame) = 0, self._capture.retrieve()
        while more:
            self._times.append(self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            if count and self._times[-1] <= self._times[-2]:  # some containers have no timestamps
                self._times[-1] = self._times[-2] + 1 / self.rate
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            count, (more, frame) = count + 1, self._capture.read()
        self._capture.release()
        if count < 0.98 * self.length - 1:  # the header's figure may be an estimate
            log.warning("%s ends after %d of its %d frames.", self.path, count, self.length)

    def seconds_at(self, frame: int) -> float:
        """The timestamp of a frame that has been read. Phones record at an uneven rate."""
        return self._times[frame] - self._times[0]


class Camera:
    path, length = None, 0

    def __init__(self, index: int) -> None:
        self._index, self._capture = index, cv2.VideoCapture(index)
        if not self._capture.isOpened():
            advice = "Check that it is connected, and that no other program is using it."
            raise InputError(f"Camera {index} cannot be opened. {advice}")
        self._capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)  # or a slow model would see old frames
        self.rate = max(self._capture.get(cv2.CAP_PROP_FPS), 0) or _USUAL_RATE
        self._first = self._latest = 0.0

    def frames(self) -> Generator[np.ndarray, None, None]:
        """uint8 RGB frames, captured on demand. Closing the generator releases the camera."""
        try:
            while (taken := self._capture.read())[0]:
                self._latest = time.monotonic()
                self._first = self._first or self._latest
                yield cv2.cvtColor(taken[1], cv2.COLOR_BGR2RGB)
            log.warning("Camera %d has stopped giving frames.", self._index)
        finally:
            self._capture.release()

    def seconds_at(self, frame: int) -> float:
        """The latest frame's time by the clock, since a slow model drops frames."""
        return self._latest - self._first


@contextlib.contextmanager
def open_writer(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds an RGB frame to an MP4 file in H.264, which browsers play."""
    import av  # OpenCV's wheels cannot encode it

    # A file of uneven rate may claim 90,000 frames a second, which milliseconds would round away.
    options = {"movflags": "faststart", "movie_timescale": "90000"}
    with av.open(path.resolve().as_posix(), "w", "mp4", options) as container:
        exact = Fraction(rate).limit_denominator(_MAX_DENOMINATOR)
        stream = container.add_stream("libx264", exact, {"preset": "veryfast"}, pix_fmt="yuv420p")

        def add(frame: np.ndarray) -> None:
            # The codec takes even sides only.
            frame = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))

        try:
            yield add
            container.mux(stream.encode())
        except av.FFmpegError as error:  # such as a frame that is too large for the codec
            raise OSError(error.errno, error.strerror) from error
