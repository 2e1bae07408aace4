"""Data sets known by name: the embedded digits, and downloads with their authors' checksums."""

import os
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from margrave.core.errors import InputError
from margrave.data.found import Found
from margrave.data.labels import numbered
from margrave.data.split import Split, hold_out
from margrave.data.storage import cache_folder


@dataclass(frozen=True)
class Download:
    address: str
    md5: dict[str, str]
    classes: tuple[str, ...] | None = None


CATALOGUE = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
    ),
}


def catalogue_name(spelling: str) -> str | None:
    """Return the name that "CIFAR-10" or "fashion_mnist" stands for."""
    plain = spelling.lower().replace("-", "").replace("_", "")
    return next((name for name in CATALOGUE if name.replace("-", "") == plain), None)


def fetch(name: str) -> Path:
    """Return the set's only file or its folder, downloading whatever is missing or damaged."""
    from margrave.data.downloads import download

    entry, folder = CATALOGUE[name], cache_folder() / name
    mirror = os.environ.get("MARGRAVE_MIRROR")
    address = f"{mirror.rstrip('/')}/{name}" if mirror else entry.address
    for file, md5 in entry.md5.items():
        try:
            download(f"{address}/{file}", folder / file, md5)
        except OSError as error:
            raise InputError(
                f"Cannot download {address}/{file}: {error}. You can also get the files another "
                "way and pass their folder as --data, or set MARGRAVE_MIRROR."
            ) from error
    return folder if len(entry.md5) > 1 else folder / file


def read_digits() -> Found:
    """Return the embedded digits: 1,797 handwritten 8×8 images, with pixels from 0 to 16.

    E. Alpaydin and C. Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning
    Repository, doi:10.24432/C50P49, CC BY 4.0. The values are those of scikit-learn's copy.
    """
    with (files(__package__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        pixels, labels = torch.from_numpy(arrays["pixels"]), torch.from_numpy(arrays["labels"])
    train, test = hold_out(Split(pixels / 16, labels.long()), 0.2)
    return Found({"train": train, "test": test}, classes=numbered(10))
