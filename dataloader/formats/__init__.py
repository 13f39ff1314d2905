"""One module per label format. Each has one function:

    def read(folder: Folder) -> DataSet | None

It returns None where the folder holds nothing of its format, and leaves checking to
`dataloader.label_repair`. Every module here is tried, so a new format touches no other file.
One that sets `IS_LAST_RESORT = True` is tried only where no other has found labels.
"""
