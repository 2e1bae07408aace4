"""Folders: every image is read, or the user hears of it."""

import os

import pytest
from data_files import pixels, write_classes, write_image
from PIL import Image

from margrave.core.errors import InputError, MargraveWarning
from margrave.data.images import is_image
from margrave.data.options import reading_options
from margrave.data.sources import read
from margrave.data.unlabelled import read_unlabelled


def found_in(folder, **options):
    return read(folder, reading_options(options))


def sizes(found):
    return {name: len(split) for name, split in found.splits.items()}


@pytest.mark.parametrize(
    "tree",
    [
        {"car": ["day", "night"], "plane": ["day", "night"], "train": ["day", "night"]},
        {"bus": ["city", "school"], "train": ["steam", "diesel"]},
        {"control": ["p1", "p2"], "test": ["p3", "p4"]},
    ],
)
def test_a_class_may_be_called_train(tmp_path, tree, capsys):
    for name, inner in tree.items():
        write_classes(tmp_path / name, inner, count=2)
    found = found_in(tmp_path)
    assert found.classes == tuple(tree) and sizes(found) == {"train": 4 * len(tree)}
    assert 'data.layout="classes"' in capsys.readouterr().err


@pytest.mark.parametrize(
    "names", [("train", "test_set"), ("seg_train", "seg_test"), ("TrainingData", "testset")]
)
def test_splits_under_longer_names(tmp_path, names):
    write_classes(tmp_path / names[0], count=3)
    write_classes(tmp_path / names[1], count=1)
    found = found_in(tmp_path)
    assert found.classes == ("cat", "dog") and sizes(found) == {"train": 6, "test": 2}


def test_a_folder_beside_the_splits_is_named_and_the_layout_can_be_set(tmp_path):
    for name in ("train", "march"):
        write_classes(tmp_path / name, count=2)
    with pytest.warns(MargraveWarning, match=r"'march'.*data\.layout"):
        found = found_in(tmp_path)
    assert found.classes == ("cat", "dog") and "'march'" in found.warnings[0]
    assert found_in(tmp_path, layout="classes").classes == ("march", "train")


def test_splits_without_classes_are_no_classes(tmp_path):
    write_classes(tmp_path, ["train", "test"])
    with pytest.raises(InputError, match="no class folders"):
        found_in(tmp_path)
    assert found_in(tmp_path, layout="classes").classes == ("test", "train")


def test_linked_folders_are_read_and_loops_end(tmp_path):
    write_classes(tmp_path / "data", count=2)
    write_classes(tmp_path, ["more"], count=3)
    (tmp_path / "data/cat/more").symlink_to(tmp_path / "more")
    (tmp_path / "data/dog/all").symlink_to(tmp_path / "data")
    (tmp_path / "more/again").symlink_to(tmp_path / "data/cat")
    assert found_in(tmp_path / "data").splits["train"].labels.bincount().tolist() == [5, 2]
    assert len(read_unlabelled([tmp_path / "data/cat"], (3, 6, 8)).names) == 5


def test_unreadable_formats_and_empty_classes_are_named(tmp_path, capsys):
    write_classes(tmp_path, count=2)
    (tmp_path / "eel").mkdir()
    (tmp_path / "eel/IMG_1.HEIC").write_bytes(b"....ftypheic")
    (tmp_path / "cat/clip.mov").write_bytes(b"")
    with pytest.warns(MargraveWarning):
        said = " ".join(found_in(tmp_path).warnings)
    assert "IMG_1.HEIC" in said and "'eel'" in said and "clip.mov" in capsys.readouterr().err
    with pytest.warns(MargraveWarning, match=r"IMG_1\.HEIC"):
        assert len(read_unlabelled([tmp_path], (3, 6, 8)).names) == 4
    assert "clip.mov" in capsys.readouterr().err


def test_avif_is_read(tmp_path):
    if not is_image(tmp_path / "a.avif"):
        pytest.skip("this Pillow cannot read AVIF")
    Image.new("RGB", (8, 6), (200, 100, 50)).save(tmp_path / "a.avif")
    colour = 255 * read_unlabelled([tmp_path], (3, 6, 8)).inputs[0, :, 0, 0]
    assert colour.tolist() == pytest.approx([200, 100, 50], abs=4)


def test_further_pages_of_an_image_are_mentioned(tmp_path):
    pages = [Image.fromarray(pixels(6, 8, seed=seed)) for seed in (0, 1)]
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    with pytest.warns(MargraveWarning, match=r"first frame or page .*stack\.tif"):
        read_unlabelled([tmp_path], (1, 6, 8))


def test_latin_1_names_become_text(tmp_path):
    write_classes(tmp_path, ["tea"])
    try:
        write_image(tmp_path / os.fsdecode(b"caf\xe9/cr\xe8me.png"), pixels(6, 8, 3))
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode names")
    assert found_in(tmp_path).classes == ("café", "tea")
    assert read_unlabelled([tmp_path], (3, 6, 8)).names[0].endswith("café/crème.png")


@pytest.mark.parametrize(
    ("classes", "dotted"), [("", ""), ("train", "train"), ("train", ""), ("unpacked", "")]
)
def test_a_folder_of_images_with_a_leading_dot_is_named(tmp_path, classes, dotted):
    write_classes(tmp_path / classes, count=2)
    write_classes(tmp_path / dotted, [".22 calibre", ".git", ".ipynb_checkpoints"], count=2)
    (tmp_path / dotted / ".no images").mkdir()
    with pytest.warns(MargraveWarning, match=r"leading dot: '\.22 calibre'\. Rename"):
        found = found_in(tmp_path)
    assert found.classes == ("cat", "dog") and len(found.warnings) == 1
