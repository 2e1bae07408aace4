"""The embedded digits: 1,797 handwritten 8×8 images.

E. Alpaydin and C. Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning
Repository, doi:10.24432/C50P49, CC BY 4.0. The values are those of scikit-learn's copy.
"""

from importlib.resources import files

import numpy as np
import torch

from margrave.data.found import Found
from margrave.data.labels import numbered
from margrave.data.split import Split, hold_out

BRIGHTEST = 16


def read_digits() -> Found:
    with (files(__package__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        pixels, labels = torch.from_numpy(arrays["pixels"]), torch.from_numpy(arrays["labels"])
    train, test = hold_out(Split(pixels / BRIGHTEST, labels.long()), 0.2)
    return Found({"train": train, "test": test}, classes=numbered(10))
