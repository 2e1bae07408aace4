import struct
import zlib

import numpy as np
import pytest
import torch
from data_files import pixels, write_classes, write_image
from PIL import Image

from margrave.core.errors import InputError
from margrave.data.loading import load_data, load_like
from margrave.data.unlabelled import read_unlabelled


def read(path, shape):
    return read_unlabelled([path], shape).inputs[0]


def as_input(array):
    return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1) / 255


def test_class_folders_are_split_by_class_and_strays_are_skipped(tmp_path, capsys):
    write_classes(tmp_path, count=10)
    (tmp_path / "cat" / "notes.txt").write_text("not an image")
    (tmp_path / "cat" / "._cat_0.png").write_bytes(b"resource fork")
    write_classes(tmp_path, [".ipynb_checkpoints", "__MACOSX"])
    data = load_data(tmp_path)
    assert data.classes == ("cat", "dog") and data.input_shape == (3, 6, 8)
    assert data.test.labels.bincount().tolist() == [2, 2]
    rows = torch.cat([split.rows for split in (data.train, data.validation, data.test)])
    assert sorted(rows.tolist()) == list(range(20))
    assert "notes.txt" in capsys.readouterr().err


def test_train_and_test_folders(tmp_path):
    write_classes(tmp_path / "Train", ["2", "10", "1"])
    write_classes(tmp_path / "test", ["10"], count=2)
    data = load_data(tmp_path)
    assert data.classes == ("1", "2", "10") and data.test.labels.tolist() == [2, 2]
    assert torch.equal(data.test.inputs[1], as_input(pixels(6, 8, 3, seed=1)))
    write_classes(tmp_path / "test", ["bird"])
    with pytest.raises(InputError, match="'bird'"):
        load_data(tmp_path)


def test_a_class_may_be_called_valid(tmp_path):
    write_classes(tmp_path, ["invalid", "valid"])
    assert load_data(tmp_path).classes == ("invalid", "valid")


def test_all_examples_can_be_test_examples(tmp_path):
    write_classes(tmp_path / "test")
    assert len(load_data(tmp_path).test) == len(load_data(tmp_path / "test", test=1).test) == 10


def test_mixed_sizes_and_modes_come_to_one_shape(tmp_path):
    for index, shape in enumerate([(20, 30), (40, 20, 3), (24, 24, 4), (90, 70, 3), (22, 50)]):
        for name in ("a", "b"):
            write_image(tmp_path / name / f"{index}.PNG", pixels(*shape))
    assert load_data(tmp_path).input_shape == (3, 22, 22)
    assert load_data(tmp_path, size=9).input_shape == (3, 9, 9)
    assert load_data(tmp_path, size=(1, 4, 6)).input_shape == (1, 4, 6)


def test_resizing_crops_the_centre(tmp_path):
    wide = np.zeros((20, 60), np.uint8)
    wide[:, 15:45] = 255
    assert read(write_image(tmp_path / "wide.png", wide), (1, 10, 10)).min() == 1


def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path):
    for name in ("a", "b"):
        write_image(tmp_path / name / "deep.png", np.uint16([[0, 100], [30000, 65535]]))
    data = load_data(tmp_path, test=1)
    expected = torch.tensor([[[0, 100], [30000, 65535]]]) / 65535
    assert torch.allclose(data.test.inputs[0], expected)


def test_transparent_pixels_are_white(tmp_path):
    path = write_image(tmp_path / "a.png", np.uint8([[[9, 8, 7, 255], [9, 8, 7, 0]]]))
    assert torch.equal(read(path, (3, 1, 2)), as_input(np.uint8([[[9, 8, 7], [255] * 3]])))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    upright = np.zeros((32, 16), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a", "b"):
        write_image(tmp_path / name / f"x.{suffix}", np.rot90(upright).copy(), exif=exif)
    assert torch.allclose(load_data(tmp_path, test=1).test.inputs[0], as_input(upright), atol=0.02)


def test_tiny_imagenet_layout(tmp_path):
    for wnid in ("n01", "n02"):
        write_classes(tmp_path / "train" / wnid, ["images"], suffix="JPEG")
        (tmp_path / "train" / wnid / f"{wnid}_boxes.txt").write_text("")
    for split in ("val", "test"):
        write_classes(tmp_path / split, ["images"], count=2, suffix="JPEG")
    lines = "images_0.JPEG\tn02\t0\t0\t5\t5\nimages_1.JPEG\tn01\t0\t0\t5\t5\n"
    (tmp_path / "val" / "val_annotations.txt").write_text(lines)
    data = load_data(tmp_path)
    assert data.classes == ("n01", "n02") and data.test.labels.tolist() == [1, 0]
    assert len(data.train) + len(data.validation) == 10


def test_kaggle_imagenet_layout(tmp_path):
    images = tmp_path / "ILSVRC/Data/CLS-LOC"
    write_classes(images / "train", ["n01", "n02"], suffix="JPEG")
    write_classes(images, ["val", "test"], count=2, suffix="JPEG")
    lines = "ImageId,PredictionString\nval_1,n01 1 2 3 4\nval_0,n02 1 2 3 4 n02 1 1 2 2\n"
    (tmp_path / "LOC_val_solution.csv").write_text(lines)
    assert load_data(tmp_path).test.labels.tolist() == [1, 0]


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    write_classes(tmp_path)
    path = tmp_path / "cat" / "cat_0.png"
    whole = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + whole[24:29]
    path.write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
    with pytest.raises(InputError, match=r"cat_0\.png has more pixels than the limit"):
        load_data(tmp_path)


@pytest.mark.parametrize("content", [b"", b"%!PS-Adobe-3.0\n%%BoundingBox: 0 0 1 1\n", None])
def test_a_damaged_image_is_named(tmp_path, content):
    write_classes(tmp_path)
    path = tmp_path / "dog" / "dog_3.png"
    path.write_bytes(path.read_bytes()[:90] if content is None else content)
    with pytest.raises(InputError, match=r"dog_3\.png"):
        load_data(tmp_path)


def test_generated_images_take_the_shape_and_classes_of_the_data(tmp_path):
    write_classes(tmp_path / "real", ["ant", "cat", "dog"])
    write_classes(tmp_path / "made", ["Dog"], count=3, shape=(20, 20))
    data = load_data(tmp_path / "real")
    made = load_like(tmp_path / "made", data)
    assert made.input_shape == (3, 6, 8) and made.labels.tolist() == [2, 2, 2]
    np.savez(tmp_path / "made.npz", image=pixels(3, 6, 8, 3), label=[2, 0, 1])
    assert load_like(tmp_path / "made.npz", data).labels.tolist() == [2, 0, 1]
    np.savez(tmp_path / "made.npz", image=pixels(4, 6, 8, 3), label=[2, 0, 1, 3])
    with pytest.raises(InputError, match="label 3"):
        load_like(tmp_path / "made.npz", data)
    write_classes(tmp_path / "other", ["eel"])
    with pytest.raises(InputError, match="'eel'"):
        load_like(tmp_path / "other", data)
