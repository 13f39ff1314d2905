"""Finds the file name in the URL that Label Studio gives an image. Nothing is ever fetched."""

import base64
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from dataloader.reading.folder import grouped

# An upload is stored behind a random prefix: eight hexadecimal digits, or 32 in early versions.
_UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?((?:[0-9a-f]{8}-|[0-9a-f]{32}-)?([^/]+))")


def path_in(url: str) -> str:
    """The path of an upload, of a local file, or within a bucket or a web site."""
    if "://" not in url and not url.startswith(("/data/", "/tasks/", "/storage-data/")):
        return url
    parts = urlsplit(url.replace("+", "%2B"))
    query = {key: values[0] for key, values in parse_qs(parts.query).items()}
    if cloud := query.get("fileuri"):
        return path_in(cloud if "://" in cloud else base64.urlsafe_b64decode(cloud).decode())
    return "/" + (query.get("d") or query.get("filepath") or unquote(parts.path)).lstrip("/")


class OnDisk:
    """An upload gains a prefix and loses odd characters. The user's own copy does not."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._names = {image.name for image in images}
        self._originals = grouped(
            self._names, lambda x: re.sub(r"[^-\w.]", "", x.replace(" ", "_"))
        )

    def names(self, paths: Iterable[str]) -> dict[str, str]:
        """What to look for. The prefix goes only where one upload and one file name remain."""
        names = {path: path for path in paths}
        uploads = {path: found for path in names if (found := _UPLOAD.fullmatch(path))}
        uses = Counter(found[2] for found in uploads.values())
        for path, found in uploads.items():
            stored, bare = found.groups()
            originals = self._originals[bare]
            is_plain = stored not in self._names and uses[bare] == 1 and len(originals) == 1
            names[path] = originals[0] if is_plain else stored
        return names
