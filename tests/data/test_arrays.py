import zipfile

import numpy as np
import pytest
import torch
from data_files import pixels

from margrave.core.errors import InputError
from margrave.data.loading import load_data
from margrave.data.unlabelled import read_unlabelled

IMAGES = pixels(12, 3, 9, 10)
LAST = IMAGES.transpose(0, 2, 3, 1)
LABELS = np.arange(12) % 3
EXPECTED = torch.from_numpy(IMAGES) / 255


def loaded(folder, **arrays):
    np.savez_compressed(folder / "data.npz", **arrays)
    return load_data(folder / "data.npz")


@pytest.mark.parametrize(
    "images", [IMAGES, LAST, LAST / 255, np.asfortranarray(LAST), (IMAGES / 255).astype(">f4")]
)
def test_keras_names_in_any_layout(tmp_path, images):
    data = loaded(tmp_path, x_train=images, y_train=LABELS, x_test=images, y_test=LABELS)
    assert torch.allclose(data.test.inputs, EXPECTED) and data.box == (0, 1) and data.scale is None


def test_medmnist_names_keep_their_validation_split(tmp_path):
    arrays = {}
    for split, count in (("train", 12), ("val", 5), ("test", 4)):
        arrays[f"{split}_images"] = IMAGES[:count, 0]
        arrays[f"{split}_labels"] = LABELS[:count, None].astype(np.uint8)
    data = loaded(tmp_path, **arrays)
    assert (len(data.train), len(data.validation), len(data.test)) == (12, 5, 4)
    assert torch.equal(data.test.inputs, EXPECTED[:4, :1])


@pytest.mark.parametrize("labels", [np.eye(3)[LABELS], LABELS * 1.0, np.array([*"abc"])[LABELS]])
def test_one_hot_float_and_text_labels(tmp_path, labels):
    data = loaded(tmp_path, X_train=IMAGES, Y_train=labels, testX=IMAGES, testY=labels)
    assert data.test.labels.tolist() == LABELS.tolist() and len(data.classes) == 3


@pytest.mark.parametrize("shape", [(3, 50), (1, 4, 4), (1, 8, 40), (3, 4, 4), (30,)])
def test_other_shapes_and_ranges_stay_as_they_are(tmp_path, shape):
    values = np.random.default_rng(0).normal(size=(12, *shape))
    data = loaded(tmp_path, x=values, y=LABELS)
    assert data.input_shape == shape and data.box is None
    assert (data.scale is None) == (len(shape) > 1)
    assert torch.equal(data.test.inputs, torch.from_numpy(values).float()[data.test.rows])


def test_npy_files_pair_up_by_name(tmp_path):
    np.save(tmp_path / "images.npy", LAST)
    with pytest.raises(InputError, match="Cannot pair"):
        load_data(tmp_path / "images.npy")
    np.save(tmp_path / "labels.npy", LABELS)
    for source in (tmp_path, tmp_path / "images.npy"):
        assert torch.equal(load_data(source, test=1).test.inputs, EXPECTED)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.where(IMAGES[0, 0, 0, 0] == IMAGES, np.nan, 0), "y": LABELS}, "Example 0 .*NaN"),
        ({"x": IMAGES, "y": LABELS - 1}, "is -1, out of range"),
        ({"x": IMAGES, "y": np.r_[LABELS[:11], 10**9]}, "Example 11 .*out of range"),
        ({"x": IMAGES, "y": LABELS + 0.5}, "whole number"),
        ({"x": IMAGES, "y": LABELS[:5]}, "5 labels"),
        ({"x": IMAGES, "y": np.ones((12, 3))}, "several labels"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "no examples"),
        ({"x": np.array([{}] * 12), "y": LABELS}, "pickle"),
        ({"a": IMAGES, "b": LABELS}, "offers a, b"),
        ({"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS + 1}, "is 3"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES[:, :1], "y_test": LABELS}, "shapes"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, cause):
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path, **arrays)


def test_a_lying_header_and_a_bomb_are_refused(tmp_path):
    np.save(tmp_path / "y.npy", LABELS)
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="truncated"):
        load_data(tmp_path)
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2**26 + 1))
    with pytest.raises(InputError, match="200 times"):
        load_data(tmp_path / "bomb.npz")


@pytest.mark.parametrize("values", [LAST, IMAGES[0], LAST[0], EXPECTED.flatten(1).numpy()])
def test_new_inputs_with_or_without_a_batch_axis(tmp_path, values):
    np.save(tmp_path / "new.npy", values)
    new = read_unlabelled([tmp_path / "new.npy"], (3, 9, 10))
    assert torch.equal(new.inputs, EXPECTED[: len(new.names)]) and new.names[0].endswith("npy[0]")
    with pytest.raises(InputError, match="shape"):
        read_unlabelled([tmp_path / "new.npy"], (3, 9, 9))
