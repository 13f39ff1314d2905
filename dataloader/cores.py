"""How much of the machine this process has."""

import functools


@functools.cache
def available() -> int:
    """The cores that its affinity and its container's quota allow, which may be few of all."""
    import joblib  # slow to load, and many commands never ask

    return int(joblib.cpu_count())
