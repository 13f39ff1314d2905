"""What a model's keypoints are, and what follows from their names."""

import functools
import re
from collections.abc import Sequence

from configs.task import FieldSpec

# From https://cocodataset.org/#keypoints-eval, where a point on the left has its twin's sigma.
_PAIRED = {"eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062}
_PAIRED |= {"hip": 0.107, "knee": 0.087, "ankle": 0.089}
COCO_SIGMAS = {"nose": 0.026} | {
    f"{side} {part}": sigma for part, sigma in _PAIRED.items() for side in ("left", "right")
}
DEFAULT_SIGMA = 0.05
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


class KeypointSpec(FieldSpec):
    """An object's value is [points, 3]: x, y, and a label's visibility or a prediction's score."""

    name = "keypoints"

    def __init__(
        self,
        names: Sequence[str] = (),
        edges: Sequence[Sequence[int]] = (),
        flip: Sequence[int] = (),
        sigmas: Sequence[float] = (),
    ) -> None:
        self.names, self.edges, self.flip = tuple(names), edges, flip
        self.sigmas = sigmas or usual_sigmas(names)
        self.shape = (len(names), 3)


def usual_sigmas(names: Sequence[str]) -> list[float]:
    """COCO's for its 17 points, in any order, and for 17 that have only numbers."""
    if len(names) == len(COCO_SIGMAS) and are_numbers(names):
        return list(COCO_SIGMAS.values())
    spelt = [" ".join(_words(name)) for name in names]
    if set(spelt) == COCO_SIGMAS.keys():
        return [COCO_SIGMAS[name] for name in spelt]
    return [DEFAULT_SIGMA] * len(names)


def are_numbers(names: Sequence[str]) -> bool:
    """Whether the points have no names but their places, from 1."""
    return list(names) == [str(index + 1) for index in range(len(names))]


def called(own: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """`own` as `names` has them. Where either is only numbers, equally many go by place."""
    return names if len(own) == len(names) and (are_numbers(own) or are_numbers(names)) else own


@functools.lru_cache(1024)
def places(own: tuple[str, ...], names: tuple[str, ...]) -> list[int | None]:
    """Where each of the names is among `own`, if it is there."""
    same = called(own, names)
    return [same.index(name) if name in same else None for name in names]


def flip_by_names(names: Sequence[str]) -> list[int]:
    """Each point's mirror image. It is empty unless some have a side, and each of those a twin."""
    spelt = [_words(name) for name in names]
    mirrored = [[_OTHER_SIDE.get(word, word) for word in words] for words in spelt]
    if mirrored == spelt or any(spelt.count(words) != 1 for words in mirrored):
        return []
    return [spelt.index(words) for words in mirrored]


def _words(name: str) -> list[str]:
    """`left_eye`, `Left Eye` and `leftEye` have the same words, and so have `LEye` and `l-eye`."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", apart.lower())
