import json

import pytest

from configs.errors import InputError
from modeling.weights import model_folder


def find_with(folder, **changes):
    stored = model_folder.Manifest({"cat": 1}).as_dict() | changes
    (folder / "model.json").write_text(json.dumps(stored))
    return model_folder.find(folder)


def test_ids_keep_their_kind(tmp_path):
    classes = [{"name": "a", "id": 7.0}, {"name": "b", "id": "007"}, {"name": "c", "id": 2**70}]
    manifest = find_with(tmp_path, classes=classes, image_size=[3, 4]).manifest
    assert json.dumps(list(manifest.category_ids.values())) == f'[7, "007", {2**70}]'
    assert manifest.image_size == (3, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": [{"name": "a", "id": 1}, {"name": "a", "id": 2}]}, "are named a"),
        ({"classes": [{"name": None, "id": 1}]}, "has None"),
        ({"min_score": "n/a"}, "min_score has 'n/a'"),
    ],
)
def test_a_wrongly_edited_manifest_is_refused_with_its_fault(changes, message, tmp_path):
    with pytest.raises(InputError, match=f"model.json: .*{message}"):
        find_with(tmp_path, **changes)
