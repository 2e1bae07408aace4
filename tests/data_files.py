"""Write small data files in the formats that margrave reads."""

import gzip
import struct

import numpy as np
from PIL import Image


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, *, packed=True, count=30):
    """Return the test images and labels."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, prefix in enumerate(("train", "t10k")):
        images, labels = pixels(count, 5, 7, seed=seed), np.arange(count, dtype=np.uint8) % 3
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            content = gzip.compress(idx_bytes(array), mtime=0) if packed else idx_bytes(array)
            (folder / f"{prefix}-{name}-ubyte{'.gz' * packed}").write_bytes(content)
    return images, labels


def write_cifar(folder, classes=10):
    """Return the test images and labels."""
    folder.mkdir(parents=True, exist_ok=True)
    batches = [f"data_batch_{n}.bin" for n in range(1, 6)] + ["test_batch.bin"]
    for seed, name in enumerate(batches if classes == 10 else ["train.bin", "test.bin"]):
        images, labels = pixels(4, 3, 32, 32, seed=seed), np.uint8([0, classes - 1, 2, 1])
        coarse = [] if classes == 10 else [np.full(4, 7, np.uint8)]
        records = np.column_stack([*coarse, labels, images.reshape(4, -1)])
        (folder / name).write_bytes(records.tobytes())
    names = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"
    (folder / names).write_text("".join(f"thing{n}\n" for n in range(classes)) + "\n")
    return images, labels


def write_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def write_classes(folder, classes=("cat", "dog"), count=5, shape=(6, 8, 3), suffix="png"):
    for label, name in enumerate(classes):
        for index in range(count):
            array = pixels(*shape, seed=100 * label + index)
            write_image(folder / name / f"{name}_{index}.{suffix}", array)


def table_rows(count=30):
    values = np.random.default_rng(0).normal([5, 2000, 0], [1, 300, 1], (count, 3)).round(2)
    rows = [[*map(str, row), ("Bénin", "Malin")[index % 2]] for index, row in enumerate(values)]
    return [["größe", "area", "tilt", "kind"], *rows]


def csv_text(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)
