"""Which output of a model each class of the data gets."""

import pytest
import torch

from margrave.core.errors import InputError
from margrave.data import wordnet
from margrave.data.dividing import Files
from margrave.data.matching import matched
from margrave.data.split import Split

ANIMALS = ["tench, Tinca tinca", "crane", "great white shark", "crane", "daisy"]


@pytest.fixture
def match(tmp_path, monkeypatch):
    monkeypatch.setattr(wordnet, "find_spec", lambda name: None)

    def run(classes, model, mapping=None):
        """Give one example of each class to a model with these names, or this many outputs."""
        classes = tuple(map(str, classes))
        split = Split(torch.zeros(len(classes), 1), torch.arange(len(classes)), classes=classes)
        files = Files(
            {"train": split}, classes=classes, source=tmp_path, options={"classes": mapping}
        )
        names, outputs = (None, model) if isinstance(model, int) else (model, len(model))
        test, guesses = matched(split, files, names, outputs)
        return test.labels.tolist(), test.classes, " ".join(guesses)

    return run


def test_names_and_synonyms_match_in_any_spelling(match):
    assert match(["Daisy", "Great_White_Shark", "tinca tinca"], ANIMALS) == (
        [4, 2, 0],
        tuple(ANIMALS),
        "",
    )
    assert match(["tench, Tinca tinca"], ["goldfish", "tench"])[0] == [1]
    with pytest.raises(InputError, match="'Paris, Texas', which is not among"):
        match(["Paris, Texas", "Rome"], ["Rome", "Paris, France"])


def test_a_name_that_occurs_twice_needs_a_mapping(match):
    with pytest.raises(InputError, match=r"ambiguous.* 1 and 3.*data\.classes\.crane="):
        match(["crane", "daisy"], ANIMALS)
    assert match(["crane", "daisy"], ANIMALS, {"crane": 3})[::2] == ([3, 4], "")


def test_other_names_are_matched_by_position_only_with_a_warning(match):
    labels, _, guesses = match(["no", "yes"], ["a", "b"])
    assert labels == [0, 1]
    assert "'no' as 'a', 'yes' as 'b'" in guesses
    assert match(["no", "yes"], ["a", "b"], {"no": "b", "yes": 0})[::2] == ([1, 0], "")
    assert match(["no", "yes"], 2, ["yes", "no"]) == ([1, 0], ("yes", "no"), "")
    assert "by position" in match(["no", "yes"], ["LABEL_0", "LABEL_1"])[2]
    for model in (ANIMALS, 5):
        with pytest.raises(InputError, match=r"data\.classes\.no=OUTPUT"):
            match(["no", "yes"], model)
    with pytest.raises(InputError, match="neither a class of the model nor an output from 0 to 1"):
        match(["no", "yes"], 2, {"no": 2, "yes": 0})


def test_label_seven_is_output_seven(match):
    assert match([1, 2, 7], 10) == ([1, 2, 7], tuple("0123456789"), "")
    assert match([1, 3], ["1", "2", "3"]) == ([0, 2], ("1", "2", "3"), "")
    labels, names, guesses = match([1, 2, 3], 3)
    assert (labels, names) == ([0, 1, 2], ("1", "2", "3"))
    assert "'1' as output 0" in guesses
    assert "'0' as 'cat'" in match([0, 1], ["cat", "dog"])[2]
    with pytest.raises(InputError, match="'12', but the model has 10 outputs"):
        match([1, 12], 10)


def test_wordnet_ids_need_a_list_of_their_names(match, tmp_path):
    with pytest.raises(InputError, match=r"'n00000004', which is not among.*timm"):
        match(["n00000004", "n00000009"], ANIMALS)
    assert match(["n00000004-daisy", "n00000009_tench"], ANIMALS)[::2] == ([4, 0], "")
    assert match(["n00000009"], ["n00000004 daisy", "n00000009 tench"])[0] == [1]
    (tmp_path / "words.txt").write_text("n00000004\tdaisy\nn00000009\ttench, Tinca tinca\n")
    assert match(["n00000004", "n00000009"], ANIMALS)[::2] == ([4, 0], "")


def test_an_installed_list_settles_names_that_occur_twice(match, tmp_path, monkeypatch):
    monkeypatch.undo()
    lists = tmp_path / "site/timm/data/_info"
    lists.mkdir(parents=True)
    (tmp_path / "site/timm/__init__.py").write_text("raise ImportError")
    ids = [f"n0000000{at}" for at in range(5)]
    (lists / "imagenet_synsets.txt").write_text("\n".join(ids))
    lemmas = [f"{each}\t{name}" for each, name in zip(ids, ANIMALS, strict=True)]
    (lists / "imagenet_synset_to_lemma.txt").write_text("\n".join(lemmas))
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert match(ids[3:], ANIMALS)[::2] == ([3, 4], "")
    assert match(ids[4:], ANIMALS[4:] + ANIMALS[:4])[0] == [0]
    labels, _, guesses = match(ids[3:], 5)
    assert labels == [3, 4]
    assert "usual order" in guesses
