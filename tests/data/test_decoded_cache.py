"""Large data lie on disk: never stale, and read a batch at a time."""

import os
import tracemalloc

import numpy as np
import pytest
import torch
from data_files import pixels, write_classes, write_idx

from margrave.data import disk, npy, storage
from margrave.data.loading import load_data
from margrave.data.options import Reading
from margrave.data.sources import read
from margrave.data.unlabelled import read_unlabelled


@pytest.fixture(autouse=True, params=["mapped", "read on demand"])
def cache(request, tmp_path, monkeypatch):
    monkeypatch.setenv("MARGRAVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 10)
    monkeypatch.setattr(disk, "has_address_limit", lambda: request.param != "mapped")
    return tmp_path / "cache/decoded"


def test_new_content_under_the_old_size_and_time_is_seen(tmp_path, cache):
    np.save(tmp_path / "y.npy", np.arange(6) % 2)
    for seed in range(3):
        np.save(tmp_path / "x.npy", values := pixels(6, 1, 4, 4, seed=seed))
        os.utime(tmp_path / "x.npy", (1e9, 1e9))
        inputs = load_data(tmp_path / "x.npy", test=1).test.inputs
        assert torch.equal(inputs, torch.from_numpy(values) / 255)
    assert len(list(cache.glob("*.bin"))) == 1


def test_other_options_get_another_entry(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.full((4, 3), 8.0), y=[0, 1, 0, 1])
    for divisor in (2, 4):
        found = read(tmp_path / "data.npz", Reading(divide_by=divisor))
        assert (found.splits["train"].inputs == 8 / divisor).all()


@pytest.mark.parametrize("source", ["photos", "idx", "columns.npz"])
def test_splits_on_disk_equal_those_in_memory(tmp_path, monkeypatch, source):
    write_classes(tmp_path / "photos", count=10)
    write_idx(tmp_path / "idx")
    by_column = np.asfortranarray(pixels(20, 2, 3, 5) / 7)
    np.savez(tmp_path / "columns.npz", x=by_column, y=np.arange(20) % 2)
    monkeypatch.setattr(npy, "CHUNK_BYTES", 1000)
    on_disk = load_data(tmp_path / source)
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 2**20)
    in_memory = load_data(tmp_path / source)
    assert on_disk.box == in_memory.box
    for name in ("train", "validation", "test"):
        assert torch.equal(getattr(on_disk, name).inputs, getattr(in_memory, name).inputs)
    if source == "columns.npz":
        assert np.allclose(load_data(tmp_path / source, test=1).test.inputs, by_column)


def test_rows_on_disk_index_as_a_tensor_does():
    values = np.arange(60, dtype=np.float32).reshape(10, 2, 3)
    stored = storage.store([values], values.shape, np.float32)
    picks = (torch.tensor([7, 8, 9, 0, 0, 3]), torch.tensor([], dtype=torch.long), torch.tensor(4))
    for indices in (*picks, slice(None), slice(8, 99), slice(1, 9, 3), slice(0)):
        assert torch.equal(stored[indices], torch.from_numpy(values)[indices])


def test_new_inputs_pass_through_a_chunk_at_a_time_and_leave_no_file(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(storage, "CHUNK_BYTES", 2**15)
    values = np.random.default_rng(0).random((500, 1000))
    np.savez_compressed(tmp_path / "new.npz", x=values)
    tracemalloc.start()
    new = read_unlabelled([tmp_path / "new.npz"], (1000,))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 4
    assert np.array_equal(new.inputs, values) and not list(cache.iterdir())


def test_middling_data_need_no_cache_folder(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    monkeypatch.setenv("MARGRAVE_CACHE", str(tmp_path / "file"))
    write_classes(tmp_path / "photos")
    assert len(load_data(tmp_path / "photos", test=1).test) == 10
