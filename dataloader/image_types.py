"""Recognises sound images of a type that cannot be read, so that none is called broken."""

import contextlib
import struct
from pathlib import PurePath
from typing import BinaryIO

from PIL import TiffImagePlugin

from configs.errors import InputError

_CAMERA_RAW = ".arw .cr2 .cr3 .crw .dng .nef .nrw .orf .pef .raf .raw .rw2 .sr2 .srw"
NAMES = {
    **dict.fromkeys((".heic", ".heif", ".hif"), "HEIC"),
    **dict.fromkeys((".dcm", ".dicom"), "DICOM"),
    **dict.fromkeys((".fits", ".fit"), "FITS"),
    **dict.fromkeys(_CAMERA_RAW.split(), "camera raw"),
    ".jxl": "JPEG XL",
    ".jxr": "JPEG XR",
    ".exr": "OpenEXR",
    ".hdr": "Radiance HDR",
    ".psd": "Photoshop",
    ".tga": "TGA",
    ".pcx": "PCX",
    ".nii": "NIfTI",
    ".svs": "whole-slide",
}
# An offset, and the bytes that stand there. Phones and converters often leave the wrong suffix.
_SIGNATURES = {
    "HEIC": (4, (b"ftypheic", b"ftypheix", b"ftyphevc")),
    "JPEG XL": (0, (b"\xff\x0a", b"\0\0\0\x0cJXL ")),
    "OpenEXR": (0, (b"v/1\x01",)),
    "Photoshop": (0, (b"8BPS",)),
    "DICOM": (128, (b"DICM",)),
}
_JPEG_OR_PNG = b"\xff\xd8\xff", b"\x89PNG"
_TIFF, _BIG_TIFF = (b"II*\0", b"MM\0*"), b"II+\0"
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3  # a TIFF's sample formats


class UnsupportedImage(InputError):
    def __init__(self, name: object, what: str) -> None:
        self.reason = f"{what} cannot be read"
        super().__init__(f"{name}: {self.reason}. Convert it to 8-bit PNG or JPEG.")


def require_supported(stream: BinaryIO, name: object) -> None:
    """Raises `UnsupportedImage` by the file's header and suffix. It leaves the stream rewound."""
    head = stream.read(132)
    if not head.startswith(_JPEG_OR_PNG):
        signed = (kind for kind, (at, marks) in _SIGNATURES.items() if head.startswith(marks, at))
        # The suffix counts too: most raw files are TIFFs, of which a decoder shows the thumbnail.
        if kind := next(signed, None) or NAMES.get(PurePath(str(name)).suffix.lower()):
            raise UnsupportedImage(name, f"{kind} images")
        if head.startswith((*_TIFF, _BIG_TIFF)) and (what := _odd_tiff(stream, head)):
            raise UnsupportedImage(name, what)
    stream.seek(0)


def _odd_tiff(stream: BinaryIO, head: bytes) -> str | None:
    """Pillow does not open most of these, so their tags are read directly."""
    with contextlib.suppress(struct.error, ValueError, OverflowError):  # the decoder refuses it
        tags = TiffImagePlugin.ImageFileDirectory_v2(head[: 16 if head[:4] == _BIG_TIFF else 8])
        stream.seek(tags.next or 0)
        tags.load(stream)
        bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
        kind = max(tags.get(TiffImagePlugin.SAMPLEFORMAT, (_UNSIGNED,)))
        is_grey = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) in (0, 1)
        most_bands = 1 if kind == _SIGNED else 4 if not is_grey else 2 if bits == 8 else 1
        if kind == _FLOAT or bits > 16 or bands > most_bands:
            values = {_FLOAT: "floating-point values", _SIGNED: "signed integers"}
            count = f"{bands} bands" if bands > 1 else "one band"
            return f"TIFF images with {count} of {bits}-bit {values.get(kind, 'integers')}"
    return None
