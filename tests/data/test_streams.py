"""Examples from a Dataset or DataLoader, and inputs that no threat can change."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from margrave.core.errors import InputError
from margrave.data import streams
from margrave.data.split import as_split


@pytest.fixture(autouse=True)
def small_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(streams, "IN_MEMORY_BYTES", 200)
    monkeypatch.setenv("MARGRAVE_CACHE", str(tmp_path))


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("kind", ["pixels", "pixels at first", "float64", "bfloat16"])
def test_a_dataset_keeps_its_exact_values(kind, count, tmp_path):
    inputs = torch.randint(256, (count, 2, 3)) / 255
    if kind == "pixels at first":
        inputs[-1] = torch.randn(2, 3)
    elif kind != "pixels":
        inputs = torch.randn(count, 2, 3, dtype=getattr(torch, kind))
    split = as_split(TensorDataset(inputs, torch.arange(count)))
    assert torch.equal(split.inputs.double(), inputs.double())
    assert split.labels.tolist() == list(range(count))
    assert (split.stored.dtype == torch.uint8) == (kind == "pixels")
    split.batch(slice(2))[0].zero_()
    assert torch.equal(split.inputs.double(), inputs.double())
    assert not list(tmp_path.iterdir())


def test_batches_are_let_go_as_they_are_read():
    alive, most = weakref.WeakSet(), 0

    class Batches(IterableDataset):
        def __iter__(self):
            nonlocal most
            for _ in range(50):
                alive.add(batch := torch.randn(8, 30))
                most = max(most, len(alive))
                yield batch, torch.zeros(8)

    assert len(as_split(DataLoader(Batches(), batch_size=None))) == 400
    assert most <= 2


def test_a_shuffled_loader_keeps_labels_with_their_inputs():
    examples = TensorDataset(torch.arange(100.0)[:, None], torch.arange(100))
    state = torch.get_rng_state()
    assert as_split(DataLoader(examples, 7, shuffle=True)).labels.tolist() == list(range(100))
    loader = DataLoader(examples, 7, sampler=SubsetRandomSampler(range(0, 100, 2)))
    first = as_split(loader)
    assert torch.equal(torch.get_rng_state(), state)
    assert first.inputs[:, 0].tolist() == first.labels.tolist() != sorted(first.labels.tolist())
    torch.manual_seed(1)
    assert torch.equal(as_split(loader).labels, first.labels)


def test_a_mapped_array_is_neither_copied_nor_written(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 3), np.float32))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    split = as_split((mapped, [0, 1, 0, 1]))
    assert split.stored.data_ptr() == mapped.ctypes.data
    split.batch(slice(2))[0].zero_()
    assert split.inputs.sum() == 12
    assert as_split((np.eye(2)[::-1], np.arange(2)[::-1])).labels.tolist() == [1, 0]


TOKENS, LABELS = torch.randint(1000, (4, 9)), torch.zeros(4).long()


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ((TOKENS, LABELS), "Tokens and other indices cannot change"),
        (TensorDataset(TOKENS, LABELS), "Tokens and other indices cannot change"),
        ((TOKENS.to(torch.uint8), LABELS), "8-bit pixels"),
        (({"ids": TOKENS, "mask": TOKENS}, LABELS), "a model that takes several"),
        (((torch.rand(4, 3), torch.rand(4, 5)), LABELS), "a model that takes several"),
        ((torch.rand(4, 3), torch.rand(4, 5), LABELS), "a model that takes several"),
        (TensorDataset(TOKENS, TOKENS, LABELS), "a model that takes several"),
        ((["good film", "bad film"], [1, 0]), "not text"),
        (DataLoader([(torch.rand(3), 0), (torch.rand(4), 1)]), "one shape"),
        (DataLoader([(torch.rand(3), 0), (torch.rand(4), 1)], 2), "one shape"),
    ],
)
def test_inputs_that_cannot_be_attacked_get_their_cause(examples, cause):
    with pytest.raises(InputError, match=cause):
        as_split(examples)
