"""Damage sound files at random: a reader gives data that can be used, or one of our errors."""

import random
import tarfile

import numpy as np
import pandas as pd
import pytest
from data_files import csv_text, pixels, table_rows, write_cifar, write_classes, write_idx

from margrave.core.errors import InputError
from margrave.data.loading import load_data

ROUNDS = 120
SPLINTERS = [b"\xff" * 4, b"\0" * 4, b",", b";", b'"', b"\n", b"-", b"9" * 12, b"nan", b"\xef\xbb"]


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(1 + (len(content) if rng.random() < 0.5 else min(len(content), 130)))
        splinter = rng.choice([*SPLINTERS, rng.randbytes(1), rng.randbytes(1), b""])
        end = rng.choice([at, at + len(splinter), at + len(splinter), at + 7, len(content)])
        content[at:end] = splinter
    return bytes(content)


def write(kind, folder):
    rows = table_rows()
    frame = pd.DataFrame(rows[1:], columns=rows[0]).astype({"area": float})
    arrays = {"x": pixels(12, 4, 5) / 255, "y": np.arange(12) % 2}
    path = folder / f"data.{kind}"
    match kind:
        case "idx" | "gz":
            write_idx(folder, packed=kind == "gz")
        case "cifar":
            write_cifar(folder, 100)
        case "tar":
            write_cifar(folder / "cifar", 100)
            with tarfile.open(path, "w") as archive:
                archive.add(folder / "cifar", "cifar")
        case "png" | "jpg" | "tif":
            write_classes(folder, count=3, suffix=kind)
        case "npy":
            for name, array in arrays.items():
                np.save(folder / name, array)
        case "npz":
            np.savez(path, **arrays)
        case "csv":
            path.write_text(csv_text(rows), "utf-8")
        case "xlsx":
            pytest.importorskip("openpyxl")
            frame.to_excel(path, index=False)
        case "parquet":
            pytest.importorskip("pyarrow")
            frame.to_parquet(path)
    return path if path.exists() else folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    ["idx", "gz", "cifar", "tar", "png", "jpg", "tif", "npy", "npz", "csv", "xlsx", "parquet"],
)
def test_damaged_files_end_in_data_or_in_our_error(tmp_path, kind):
    source = write(kind, tmp_path)
    files = [source] if source.is_file() else sorted(source.rglob("*[.-]*"))
    rng, refused = random.Random(kind), 0
    for _ in range(ROUNDS):
        path = rng.choice(files)
        sound = path.read_bytes()
        path.write_bytes(damaged(sound, rng))
        try:
            data = load_data(source)
        except InputError:
            refused += 1
        else:
            for split in (data.train, data.test):
                split.check_labels(len(data.classes))
                assert split.inputs.isfinite().all()
        path.write_bytes(sound)
    assert refused > ROUNDS / 5
