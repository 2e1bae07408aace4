import gzip
import struct
import tarfile

import numpy as np
import pytest
import torch
from data_files import idx_bytes, pixels, write_cifar, write_idx

from margrave.core.errors import InputError
from margrave.data import storage
from margrave.data.loading import load_data


def holds(split, images, labels):
    expected = torch.from_numpy(images / np.float32(255)).reshape(split.inputs.shape)
    return torch.equal(split.inputs, expected) and split.labels.tolist() == labels.tolist()


def test_digits_keep_their_test_examples_whatever_the_seed():
    data, other = load_data("digits"), load_data("digits", seed=1)
    assert (len(data.train), len(data.validation), len(data.test)) == (1295, 143, 359)
    assert data.input_shape == (1, 8, 8) and data.box == (0, 1) and data.scale is None
    assert (data.test.inputs.min(), data.test.inputs.max()) == (0, 1)
    assert torch.equal(data.test.inputs, other.test.inputs)
    assert not torch.equal(data.validation.inputs, other.validation.inputs)
    assert set(data.test.labels.bincount().tolist()) <= {34, 35, 36, 37}


@pytest.mark.parametrize("packed", [True, False])
def test_idx_folder_under_a_wrapping_folder(tmp_path, packed):
    images, labels = write_idx(tmp_path / "MNIST" / "raw", packed=packed)
    data = load_data(tmp_path)
    assert data.input_shape == (1, 5, 7) and data.classes == ("0", "1", "2")
    assert holds(data.test, images, labels)
    assert (len(data.train), len(data.validation)) == (27, 3)


def test_source_and_options_load_the_same_splits_from_another_folder(tmp_path, monkeypatch):
    write_idx(tmp_path / "mnist")
    monkeypatch.chdir(tmp_path)
    data = load_data("mnist", validation=0.3, seed=4)
    monkeypatch.chdir(tmp_path.parent)
    assert data.source == str(tmp_path / "mnist")
    again = load_data(data.source, **data.options)
    assert len(again.validation) == 9 and torch.equal(again.train.inputs, data.train.inputs)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("images", lambda whole: whole[:-9], "train-images"),
        ("images", lambda _: b"<html>Not found</html>", "does not start as an IDX"),
        ("images", lambda _: gzip.compress(idx_bytes(pixels(30, 5, 7))[:-40]), "truncated"),
        ("images", lambda _: idx_bytes(pixels(30, 5, 7)) + b"more", "holds more"),
        ("images", lambda _: idx_bytes(pixels(29, 5, 7)), "29 images"),
        ("images", lambda _: struct.pack(">4I", 2051, 2**32 - 1, 28, 28), "limits"),
        ("images", lambda _: struct.pack(">4I", 2051, 10**7, 28, 28), "truncated"),
        ("images", lambda _: gzip.compress(struct.pack(">4I", 2051, 10**7, 28, 28)), "200 times"),
        ("labels", lambda _: idx_bytes(np.uint8([0, 1, 2] * 9 + [0, 200, 1])), "28 .* is 200"),
    ],
)
def test_damaged_idx_files_are_named(tmp_path, name, content, cause):
    write_idx(tmp_path)
    (path,) = tmp_path.glob(f"train-{name}*")
    path.write_bytes(content(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        load_data(tmp_path)


def test_missing_idx_file_is_named(tmp_path):
    write_idx(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(InputError, match="t10k-labels-idx1-ubyte"):
        load_data(tmp_path)


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_folder_and_archive(tmp_path, classes):
    images, labels = write_cifar(tmp_path / "cifar", classes)
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "cifar", "../outside")
    for source in ("cifar", "cifar.tar.gz"):
        data = load_data(tmp_path / source)
        assert holds(data.test, images, labels) and data.input_shape == (3, 32, 32)
        assert data.classes[-1] == f"thing{classes - 1}"
    assert not (tmp_path.parent / "outside").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda whole: whole[:-1], "truncated"), (lambda whole: b"\x0a" + whole[1:], "label 10")],
)
def test_damaged_cifar_batch_is_named(tmp_path, change, cause):
    write_cifar(tmp_path)
    batch = tmp_path / "data_batch_3.bin"
    batch.write_bytes(change(batch.read_bytes()))
    with pytest.raises(InputError, match=f"data_batch_3.bin .*{cause}"):
        load_data(tmp_path)


def test_pickled_cifar_is_not_opened(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(b"\x80\x02}")
    with pytest.raises(InputError, match="pickle"):
        load_data(tmp_path)


def test_large_data_come_from_a_mapped_cache_that_follows_the_files(tmp_path, monkeypatch):
    monkeypatch.setenv("MARGRAVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 100)
    images, labels = write_idx(tmp_path / "idx")
    data = load_data(tmp_path / "idx")
    data.test.inputs.zero_()
    assert holds(data.test, images, labels)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/decoded/*.bin")}
    assert len(written) == 2
    assert holds(load_data(tmp_path / "idx").test, images, labels)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    (tmp_path / "idx/t10k-images-idx3-ubyte.gz").write_bytes(idx_bytes(255 - images))
    assert holds(load_data(tmp_path / "idx").test, 255 - images, labels)


@pytest.mark.parametrize(
    "options",
    [{"validation": 1}, {"validation": float("nan")}, {"seed": -1}, {"units": "x"}, {"size": 0}],
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        load_data("digits", **options)


def test_missing_path_lists_the_names(tmp_path):
    with pytest.raises(InputError, match=r"no file or folder .*fashion-mnist"):
        load_data(tmp_path / "nothing")


def test_real_mnist_is_in_the_official_order(real_data):
    data = load_data(real_data / "mnist")
    assert (len(data.train), len(data.validation), len(data.test)) == (55000, 5000, 10000)
    assert data.test.labels[:8].tolist() == [7, 2, 1, 0, 4, 1, 4, 9]
    assert data.test.inputs.mean() == pytest.approx(0.1325, abs=1e-4)
