"""Files from the Hugging Face hub, by way of its cache."""

from pathlib import Path

from configs.errors import InputError

PREFIX = "hf://"


def download(origin: str, name: str, advice: str = "") -> Path:
    """The file `name` of `hf://OWNER/NAME`. One that is in the cache needs no network."""
    import huggingface_hub  # slow to import, and most runs do without

    repository = origin.removeprefix(PREFIX).rstrip("/")
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise InputError(
            f"{origin} is not in the cache and could not be downloaded ({type(error).__name__}). "
            f"Check the name and the network. {advice}".rstrip()
        ) from error


def find(origin: str, name: str) -> Path | None:
    """The same for a file that may be absent."""
    try:
        return download(origin, name)
    except InputError:
        return None
