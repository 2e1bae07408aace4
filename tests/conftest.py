import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder with mnist/, cifar-10-batches-bin/, models/ and tabular/."""
    folder = os.environ.get("MARGRAVE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set MARGRAVE_TEST_DATA to the folder of real data and trained models")
    return Path(folder)
