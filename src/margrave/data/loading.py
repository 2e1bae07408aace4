"""From a name or a path to three splits."""

from dataclasses import replace
from pathlib import Path

from margrave.core.errors import InputError
from margrave.data.cifar import holds_cifar, read_cifar
from margrave.data.digits import read_digits
from margrave.data.idx import holds_idx, read_idx_folder
from margrave.data.split import Data, hold_out


def load_data(source: str | Path, *, validation: float | None = None, seed: int = 0) -> Data:
    """Load a data set by its name or path."""
    if source == "digits":
        found = read_digits()
    else:
        source = Path(source).expanduser().resolve()
        if source.is_dir() and holds_idx(source):
            found = read_idx_folder(source)
        elif source.is_file() or holds_cifar(source):
            found = read_cifar(source)
        else:
            raise InputError(f"There is no data set at {source}.")
    share = min(0.1, 5000 / len(found.train)) if validation is None else validation
    assert found.test is not None
    splits = (*hold_out(found.train, share, seed), found.test)
    train, held, test = (replace(split, classes=found.classes) for split in splits)
    options = {"seed": seed} | ({} if validation is None else {"validation": validation})
    return Data(train, held, test, found.classes, found.box, None, str(source), options)
