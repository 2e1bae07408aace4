"""Keys by content, fair samples, and copies that stay in one split."""

import numpy as np
import pytest
import torch
from data_files import pixels, write_classes, write_image
from memorising_runs import numbers, random_rows, write_rows

import margrave as mg
from margrave.core.errors import MargraveWarning
from margrave.data.identity import example_keys, examples_identity
from margrave.data.split import Split, hold_out


def test_keys_follow_the_values_and_not_their_type_or_place():
    stored, labels = torch.from_numpy(pixels(6, 3, 4, 4)), torch.arange(6)
    as_bytes, as_floats = Split(stored, labels), Split(stored / 255, labels)
    keys = example_keys(as_bytes)
    assert len(keys.unique()) == 6
    assert torch.equal(example_keys(Split(stored.double() / 255, labels)), keys)
    assert torch.equal(example_keys(as_floats.subset(torch.tensor([4, 1]))), keys[[4, 1]])
    assert examples_identity(as_bytes) == examples_identity(as_floats)
    nudged = as_floats.stored.clone()
    nudged[2, 0, 0, 0] = nudged[2, 0, 0, 0].nextafter(torch.tensor(2.0))
    assert (example_keys(Split(nudged, labels)) != keys).tolist() == [0, 0, 1, 0, 0, 0]


def test_stored_keys_never_change():
    from xxhash import xxh3_64_intdigest

    rows = Split(torch.tensor([[0.0, 1.0], [-0.0, 1.0], [2.0, -1.0]]), torch.zeros(3).long())
    pixel, floats = xxh3_64_intdigest(b"\x00\xff"), xxh3_64_intdigest(b"\0\0\0@\0\0\x80\xbf", 1)
    assert [key % 2**64 for key in example_keys(rows).tolist()] == [pixel, pixel, floats]


def test_the_identity_covers_labels_order_and_exact_values():
    inputs, labels = torch.rand(5, 3, dtype=torch.float64), torch.arange(5)
    variants = [
        Split(inputs, labels),
        Split(inputs, labels.flip(0)),
        Split(inputs.flip(0), labels.flip(0)),
        Split(inputs + 1e-13, labels),
    ]
    assert len(set(map(examples_identity, variants))) == 4


@pytest.mark.parametrize(
    "labels",
    [
        torch.arange(200) // 100,
        torch.arange(6) // 3,
        torch.arange(3000) // 3,
        torch.arange(200) // 25 % 2,
        (torch.arange(400) >= 360).long(),
        torch.cat([torch.zeros(20), torch.arange(380) % 2]).long(),
    ],
)
def test_a_limit_samples_sorted_classes_in_proportion(labels):
    split = Split(torch.arange(len(labels)).float()[:, None], labels)
    shares, earlier = labels.bincount() / len(labels), []
    for limit in (2, 4, 20, 100):
        sample = split.sample(limit)
        counts = sample.labels.bincount(minlength=len(shares))
        assert len(set(numbers(sample))) == min(limit, len(labels))
        assert (counts - len(sample) * shares).abs().max() <= 1
        assert torch.equal(labels[numbers(sample)], sample.labels)
        assert limit >= len(labels) or numbers(sample)[: len(earlier)] == earlier
        earlier = numbers(sample)


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_a_limit_takes_the_first_of_mixed_classes(classes):
    for _ in range(10):
        split = Split(torch.arange(2000.0)[:, None], torch.randint(classes, (2000,)))
        assert numbers(split.sample(30)) == list(range(30))


def test_data_without_copies_are_split_by_position(tmp_path):
    rows = random_rows()
    data = mg.load_data(write_rows(tmp_path / "rows.csv", rows), seed=5)
    labels = torch.tensor([row[2] == "yes" for row in rows]).long()
    rest, test = hold_out(Split(torch.arange(100.0)[:, None], labels), 0.2, 5)
    expected = [*hold_out(rest, 0.1, 5), test]
    assert list(map(numbers, (data.train, data.validation, data.test))) == [*map(numbers, expected)]
    assert data.warnings == ()


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_in_one_split_even_under_another_label(seed, tmp_path):
    rows = random_rows(50) * 3 + [(a, b, "yes") for a, b, _ in random_rows(50)]
    data = mg.load_data(write_rows(tmp_path / "rows.csv", rows), seed=seed)
    parts = [set(numbers(split)) for split in (data.train, data.validation, data.test)]
    assert [len(part) for part in parts] == [36, 4, 10]
    assert len(set.union(*parts)) == 50
    assert len(data.test) == 40


def test_copies_that_cannot_be_kept_apart_are_counted(tmp_path):
    write_rows(tmp_path / "fixed/train.csv", random_rows(40))
    write_rows(tmp_path / "fixed/test.csv", random_rows(40)[:7] + random_rows(23, 100))
    with pytest.warns(MargraveWarning, match="7 of the 30 test examples are copies"):
        assert len(mg.load_data(tmp_path / "fixed").test) == 30
    few = write_rows(tmp_path / "few.csv", [(0.5, 1, "no"), (1.5, 0, "yes")] * 25)
    with pytest.warns(MargraveWarning, match="10 of the 10 test examples are copies"):
        mg.load_data(few)


def test_a_class_of_one_example_is_named(tmp_path):
    write_classes(tmp_path, count=10)
    write_image(tmp_path / "emu/only.png", pixels(6, 8, 3, seed=99))
    with pytest.warns(MargraveWarning, match="only one example .*'emu'"):
        assert "'emu'" in mg.load_data(tmp_path).warnings[-1]


def test_classes_can_be_ordered_renamed_and_merged(tmp_path):
    path = write_rows(tmp_path / "rows.csv", random_rows())
    plain, turned = mg.load_data(path, test=1), mg.load_data(path, test=1, classes=["yes", "no"])
    assert turned.classes == ("yes", "no")
    assert torch.equal(turned.test.labels, 1 - plain.test.labels)
    renamed = mg.load_data(path, test=1, classes={"yes": "ill", "no": "well"})
    assert renamed.classes == ("ill", "well")
    assert torch.equal(renamed.test.labels, turned.test.labels)
    with pytest.raises(mg.MargraveError, match="maps 'ja'"):
        mg.load_data(path, classes={"ja": "ill"})


def test_an_option_without_effect_is_refused(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.random.rand(20, 3), y=np.arange(20) % 2)
    for source in ("digits", tmp_path / "data.npz"):
        with pytest.raises(mg.MargraveError, match=r"data\.label has no effect"):
            mg.load_data(source, label="kind")
