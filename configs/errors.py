"""The error that every package raises for something the user can put right."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message names the file, key or value, and says what to do."""


@contextmanager
def blaming(culprit: object, advice: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns a library's complaint about `culprit` into an `InputError`."""
    caught: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except InputError:
        raise
    except caught as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"{culprit}: {reason.rstrip('.')}. {advice}") from error


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """Lists the first few items for a message: `a, b, c and 7 more`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
