"""The size that an image takes in a model's input."""

from typing import Any

from configs.data import Input


def fitted(original: Any, settings: Input, zoom: Any, xp: Any) -> Any:
    """The height and width that an image's float32 [2] become. `xp` is NumPy or TensorFlow."""
    (height, width), limits = (original[0], original[1]), settings.size
    factor = xp.minimum(limits[0] / height, limits[1] / width)
    if settings.shorter_side:
        factor = xp.minimum(factor, settings.shorter_side / xp.minimum(height, width))
    if not settings.keep_aspect_ratio:
        factor = xp.stack([limits[0] / height, limits[1] / width])
    sides = xp.maximum(xp.round(original * factor * zoom), 1)
    return xp.stack([xp.minimum(sides[axis], limits[axis]) for axis in (0, 1)])
