"""TFRecords are passed over once, and then known from the cache."""

import os

import numpy as np
import pytest
from tensorflow.python.lib.io import _pywrap_file_io

from configs.errors import InputError
from dataloader import datasets, images
from dataloader.formats import tfrecord
from dataloader.reading import tfrecord_index
from tests.builders import write_coco
from tests.dataloader.label_files import write_labels


@pytest.fixture
def scans(monkeypatch, cache):
    scanned, scan = [], tfrecord_index._without_pixels
    monkeypatch.setattr(tfrecord_index, "_without_pixels", lambda f: scanned.append(f) or scan(f))
    return scanned


def write(folder, x, changed_at=None):
    split = datasets.read(write_coco(folder / "coco/a.json", [[[x, 4, 10, 10]]])).splits["train"]
    tfrecord.write(split, str(folder / "train"))
    path = folder / "train-00000-of-00001.tfrecord"
    if changed_at:
        os.utime(path, (changed_at, changed_at))
    return path


def only_record(path):
    (record,) = datasets.read(path).splits["train"].records
    return record


def test_a_second_reading_takes_the_index_from_the_cache(tmp_path, scans, cache):
    path = write(tmp_path, 3, changed_at=1e9)
    assert only_record(path) == only_record(path)
    assert len(scans) == 1
    pixels = images.read_image(tmp_path / "coco/1.png")
    np.testing.assert_array_equal(images.pixels_of(only_record(path)), pixels)
    (index,) = cache.glob("*/*")
    assert index.stat().st_size < pixels.size / 5

    index.write_bytes(index.read_bytes()[:-3])
    assert only_record(path).objects[0].box == pytest.approx((4, 3, 14, 13))
    assert len(scans) == 2


@pytest.mark.parametrize("times", [(1e9, 1e9 + 1), (None, None)], ids=["later", "at once"])
def test_a_file_that_changes_but_keeps_its_size_is_read_anew(times, tmp_path, scans):
    for x, changed_at in zip((3, 6), times, strict=True):
        assert only_record(write(tmp_path, x, changed_at)).objects[0].box[1] == pytest.approx(x)


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, cache):
    cache.parent.write_text("a file where the folder should be")
    assert len(only_record(write(tmp_path, 3, changed_at=1e9)).objects) == 1


def test_records_that_were_made_from_the_labels_beside_them_agree_with_those(tmp_path, cache):
    write_labels("voc", root := tmp_path / "set", [[("cat", 10, 5, 30, 25)]])
    tfrecord.write(datasets.read(root).splits["train"], str(root / "train"))
    assert datasets.read(root).format == "voc"
    write_labels("voc", root, [[("cat", 10, 5, 50, 25)]])
    with pytest.raises(InputError, match=r"1\.png has other boxes"):
        datasets.read(root)


def test_a_record_costs_at_most_twice_its_bytes(tmp_path, monkeypatch):
    """The mock fills its buffers as TensorFlow's stream and its file system for buckets do."""
    labels = write_coco(tmp_path / "a.json", [[[1, 1, 9, 9]]] * 6)
    tfrecord.write(datasets.read(labels).splits["train"], str(tmp_path / "train"))
    (split,) = datasets.read(str(tmp_path / "train-*")).splits.values()
    fetched, real = [], _pywrap_file_io.BufferedInputStream
    block = int(os.environ.get("GCS_READ_CACHE_BLOCK_SIZE_MB", "64")) * 2**20

    class Bucket:
        def __init__(self, file, buffer):
            self._stream, self._buffer = real(file, buffer), buffer

        def seek(self, offset):
            fetched.append(max(1, block))  # it reads one byte, to see that the file is that long
            self._stream.seek(offset)

        def read(self, count):
            fetched.extend([max(self._buffer, block)] * -(-count // self._buffer))
            return self._stream.read(count)

    monkeypatch.setattr(_pywrap_file_io, "BufferedInputStream", Bucket)
    assert all(record.stored().shape == (40, 60, 3) for record in split.records)
    used = sum(record.stored.length for record in split.records)
    assert used <= sum(fetched) <= 2 * used
