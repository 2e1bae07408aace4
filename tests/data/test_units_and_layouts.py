"""Arrays and images arrive in the units and the layout of the model."""

import numpy as np
import pytest
import torch
from data_files import pixels, write_image
from PIL import Image

from margrave.core.errors import InputError
from margrave.data.framing import Framing
from margrave.data.options import Reading, reading_options
from margrave.data.sources import read
from margrave.data.unlabelled import read_unlabelled

LABELS = np.arange(6) % 2


@pytest.fixture
def trained_on(tmp_path):
    def write_and_read(inputs, **options):
        np.savez(tmp_path / "data.npz", x=inputs, y=LABELS)
        return read(tmp_path / "data.npz", reading_options(options))

    return write_and_read


@pytest.fixture
def new_array(tmp_path):
    def write_and_read(values, shape, **options):
        np.save(tmp_path / "new.npy", values)
        how = reading_options(options)
        return read_unlabelled([tmp_path / "new.npy"], shape, how=how).inputs.numpy()

    return write_and_read


def test_the_layout_and_the_pixel_range_are_announced(trained_on, capsys):
    trained_on(pixels(6, 5, 7, 3))
    said = capsys.readouterr().err
    assert 'data.layout="image-channels-last"' in said and "data.divide_by=255" in said


@pytest.mark.parametrize(
    ("shape", "layout", "arrange"),
    [
        ((6, 12, 50), "signal", lambda x: x),
        ((6, 50, 3), "signal-channels-last", lambda x: x.transpose(0, 2, 1)),
        ((6, 4, 4), "image", lambda x: x[:, None]),
        ((6, 9, 8, 3), "image", lambda x: x),
        ((6, 3, 8, 5), "image-channels-last", lambda x: x.transpose(0, 3, 1, 2)),
    ],
)
def test_a_layout_can_be_set_and_new_arrays_follow_it(
    trained_on, new_array, shape, layout, arrange
):
    values = np.random.default_rng(0).random(shape, np.float32)
    split = trained_on(values, layout=layout).splits["train"]
    assert np.array_equal(split.inputs, arrange(values))
    assert np.array_equal(new_array(values, split.input_shape, layout=layout), arrange(values))
    assert np.array_equal(new_array(values[0], split.input_shape), arrange(values)[:1])


def test_a_guessed_layout_settles_arrays_that_fit_either_way(trained_on, new_array):
    values = pixels(6, 4, 4, 4) / 255
    guessed = {"layout": "image-channels-last", "stored_shape": [4, 4, 4]}
    assert np.array_equal(new_array(values, (4, 4, 4)), values)
    assert np.array_equal(new_array(values, (4, 4, 4), guessed=guessed), np.moveaxis(values, 3, 1))


def test_bytes_are_counts_for_a_model_of_raw_values(trained_on, new_array, tmp_path):
    counts = pixels(6, 5)
    guessed = trained_on(counts * 1.0).guesses
    assert np.array_equal(new_array(counts, (5,), guessed=guessed), counts)
    assert np.allclose(new_array(counts, (5,), guessed=trained_on(counts).guesses), counts / 255)
    found = trained_on(counts, divide_by=1)
    assert found.box is None and np.array_equal(found.splits["train"].inputs, counts)

    images = pixels(6, 1, 8, 8)
    how = Reading(guessed=trained_on(images * 1.0).guesses)
    new = read_unlabelled([write_image(tmp_path / "a.png", images[0, 0])], (1, 8, 8), how=how)
    assert np.array_equal(new.inputs, images[:1]) and not new.are_pixels


@pytest.mark.parametrize(
    ("dtype", "brightest", "options", "white"),
    [
        (np.int32, 255, {}, 255),
        (np.int32, 40_000, {}, 65535),
        (np.float32, 200, {}, 255),
        (np.float32, 1, {}, 1),
        (np.uint16, 200, {}, 65535),
        (np.uint16, 4000, {"divide_by": 4095}, 4095),
    ],
)
def test_white_in_a_tiff(tmp_path, dtype, brightest, options, white, capsys):
    for name in ("a", "b"):
        write_image(tmp_path / name / "x.tif", np.array([[0, brightest]], dtype))
    found = read(tmp_path, reading_options(options))
    assert found.splits["train"].inputs.max() == pytest.approx(brightest / white)
    assert found.box == (0, 1)
    assert options or f"data.divide_by={white}:" in capsys.readouterr().err
    # A dark image alone would be guessed otherwise.
    dark = write_image(tmp_path / "dark.tif", np.array([[0, 1]], dtype))
    how = reading_options({**options, "guessed": found.guesses})
    assert read_unlabelled([dark], (1, 1, 2), how=how).inputs.max() == pytest.approx(1 / white)


def test_pixels_past_white_are_refused_with_the_option(tmp_path):
    path = write_image(tmp_path / "x.tif", np.int32([[-1000, 3000]]))
    with pytest.raises(InputError, match=r"-1000 to 3000.*data\.divide_by"):
        read_unlabelled([path], (1, 1, 2))
    raw = read_unlabelled([path], (1, 1, 2), how=Reading(divide_by=1))
    assert raw.inputs.flatten().tolist() == [-1000, 3000]


def test_a_checkpoints_framing_is_applied_to_the_whole_jpeg(tmp_path):
    path = write_image(tmp_path / "photo.jpg", pixels(120, 180, 3))
    how = Reading(framing=Framing(size=(8, 8), resize=10, resample="bicubic"))
    with Image.open(path) as photo:
        expected = np.array(photo.resize((15, 10), Image.Resampling.BICUBIC))[1:9, 3:11]
    new = read_unlabelled([path], (3, 8, 8), how=how)
    assert torch.equal(new.inputs[0], torch.from_numpy(expected).permute(2, 0, 1) / 255)


def test_bytes_and_floats_can_be_mixed(tmp_path):
    image = pixels(8, 8)
    np.save(tmp_path / "b.npy", np.full((2, 1, 8, 8), 0.1))
    new = read_unlabelled([write_image(tmp_path / "a.png", image), tmp_path / "b.npy"], (1, 8, 8))
    assert np.allclose(new.inputs[0, 0], image / 255) and (new.inputs[1:] == 0.1).all()
