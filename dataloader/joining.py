"""Makes one data set of several, such as a first round of labels and their corrections."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from configs.messages import log
from dataloader import contents
from dataloader.records import DataSet, Id, Record, Split

_Placed = tuple[str, Record]  # with the name of its split


def joined(parts: Sequence[DataSet]) -> DataSet:
    """Classes join by name. An image that several parts hold takes the labels of the last.

    It is a training image only if it is one in all of them, so correcting it leaks nothing.
    """
    placed, repeated = _placed(parts[0]), 0
    for part in parts[1:]:
        later = _placed(part)
        repeats = contents.repeats([each for _, each in later], of=[each for _, each in placed])
        superseded = {row for rows in repeats.values() for row in rows}
        for row, earlier in repeats.items():
            splits = (name for name, _ in (later[row], *(placed[each] for each in earlier)))
            record = replace(later[row][1], id=placed[earlier[0]][1].id)
            later[row] = next((name for name in splits if name != "train"), "train"), record
        repeated += len(repeats)
        placed = [each for row, each in enumerate(placed) if row not in superseded] + later
    log.info(
        "Joined %d data sets. %d images came again, and take the later labels.",
        len(parts),
        repeated,
    )
    ids = _category_ids([split for part in parts for split in part.splits.values()])
    names = dict.fromkeys(name for name, _ in placed)
    return DataSet(
        " and ".join(dict.fromkeys(part.format for part in parts)),
        {name: Split([each for its, each in placed if its == name], ids) for name in names},
        [problem for part in parts for problem in part.problems],
        frozenset().union(*(part.left_out for part in parts)),
    )


def _placed(data: DataSet) -> list[_Placed]:
    return [(name, record) for name, split in data.splits.items() for record in split.records]


def _category_ids(splits: list[Split]) -> dict[str, Id]:
    """A class keeps its first id, unless an earlier class has that one."""
    ids: dict[str, Id] = {}
    for name, id_ in (each for split in splits for each in split.category_ids.items()):
        if name not in ids:
            taken = set(ids.values())
            ids[name] = next(x for x in count(len(ids)) if x not in taken) if id_ in taken else id_
    return ids
