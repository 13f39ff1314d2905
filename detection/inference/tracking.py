"""Follows objects through a video with the BoT-SORT of `trackers`, and counts each once.

It makes up for the camera's motion, without which small objects are lost in a pan.
"""

import importlib.util
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw

from configs.errors import InputError
from detection.inference.detector import AGNOSTIC_IOU, Thresholds, best_of_each_object
from detection_fields.detections import Detections

# The requirements of `trackers` would replace the headless OpenCV with one that needs a desktop.
_INSTALL = "pip install '.[track]' && pip install --no-deps trackers"
_FRAMES_TO_CONFIRM = 3  # in a row; fewer are a flicker
_WEAK = 0.5  # of a class's threshold: such a detection continues a track, and starts none


def check(line: Sequence[float] | None) -> None:
    if not all(map(importlib.util.find_spec, ("trackers", "supervision"))):
        raise InputError(f"Tracking needs two libraries. In the project's folder, run: {_INSTALL}")
    if line is not None and (len(line) != 4 or tuple(line[:2]) == tuple(line[2:])):
        raise InputError("--line takes two different points, as X0 Y0 X1 Y1 in pixels.")


class Tracker:
    """The objects of one video. With a `line`, X0 Y0 X1 Y1, only those that cross it count."""

    def __init__(self, thresholds: Thresholds, rate: float, line: Sequence[float] | None) -> None:
        import supervision as sv
        from trackers import BoTSORTTracker

        self._thresholds, self._ends = thresholds, line or ()
        self.lowest = {name: _WEAK * score for name, score in thresholds.items()}  # to detect from
        self._tracker = BoTSORTTracker(  # it is given scores on which each threshold is 0.5
            frame_rate=rate,
            track_activation_threshold=0.5,
            high_conf_det_threshold=0.5,
            minimum_consecutive_frames=_FRAMES_TO_CONFIRM,
            instant_first_frame_activation=False,
        )
        self._line = line and sv.LineZone(
            sv.Point(*line[:2]), sv.Point(*line[2:]), triggering_anchors=[sv.Position.CENTER]
        )
        self._votes: dict[int, Counter[str]] = defaultdict(Counter)
        self._margins: dict[int, float] = defaultdict(float)  # the sums of score less threshold
        self._crossed: set[int] = set()

    def update(self, found: Detections) -> Detections:
        """The next frame's detections that belong to a track, one for each object."""
        found = found[best_of_each_object(found, np.ones(len(found), bool), AGNOSTIC_IOU)]
        given = replace(found, encoded_masks=None).to_supervision()
        needed = np.array([self._thresholds[name] for name in found.labels])
        given.confidence = found.scores / np.maximum(found.scores + needed, 1e-9)
        given.data["row"] = np.arange(len(found))
        tracked = self._tracker.update(given, frame=found.pixels)
        tracked, ids = tracked[tracked.tracker_id >= 0], np.zeros(len(found), int)
        ids[tracked.data.get("row", [])] = tracked.tracker_id + 1
        if self._line:
            crossing = np.logical_or(*self._line.trigger(tracked))
            self._crossed.update(tracked.tracker_id[crossing] + 1)
        found = replace(found, track_ids=ids)[ids > 0]
        for id_, name, score in zip(ids[ids > 0], found.labels, found.scores, strict=True):
            self._votes[id_][name] += score
            self._margins[id_] += score - self._thresholds[name]
        return found

    def draw(self, found: Detections) -> Image.Image:
        picture = found.draw()
        if self._line:
            scale = picture.height / found.image_size[0]
            ends = [scale * value for value in self._ends]
            ImageDraw.Draw(picture).line(ends, "white", width=1 + picture.height // 300)
        return picture

    def counts(self) -> Counter[str]:
        """The objects so far, each under the class that its detections' scores vote for.

        A track's mean score must reach the threshold, which any weak object passes now and then.
        """
        tracks = self._crossed if self._line else self._votes
        counted = (id_ for id_ in tracks if self._margins[id_] >= 0)
        return Counter(self._votes[id_].most_common(1)[0][0] for id_ in counted)
