"""One module per label format. Each has one function:

    def read(folder: Folder) -> DataSet | None

It returns None where the folder holds nothing of its format, and leaves checking to
`dataloader.checks.label_repair`. Every module here is tried, so a new format touches no other file.
A module may set a later `RANK`, and is then read only where no earlier rank has found labels.
"""

from configs.errors import InputError

# A tool's own project file, and masks, often lie beside the export that was made from them.
EXCHANGE, TOOLS_OWN, MASKS = range(3)


class UnknownLayout(InputError):
    """A file resembles a format, but may well be of another, or hold no labels at all."""
