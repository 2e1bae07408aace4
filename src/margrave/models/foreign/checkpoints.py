"""A model that the user's own code builds, with weights from a file that is never run."""

import os
import pickle
import re
import sys
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.core.files import read_tensors
from margrave.core.progress import note
from margrave.data.limits import check_expansion
from margrave.data.storage import reading

# Where training scripts keep the state dict.
STATE_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights")
# DataParallel and torch.compile put these into the keys of whatever part they wrap.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def call_factory(name: str) -> nn.Module:
    """Import ``package.module:factory``, also from the current folder, and call it."""
    module, _, factory = name.rpartition(":")
    if (here := os.fspath(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        model = attrgetter(factory)(import_module(module.removesuffix(".py")))
        model = model if isinstance(model, nn.Module) else model()
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"Cannot build {name}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def load_weights(model: nn.Module, path: Path) -> None:
    """Fill every weight of ``model`` from a safetensors file or a weights-only checkpoint."""
    stored, wanted = _read_state(path), model.state_dict()
    names = _renaming(stored, wanted)
    state = {names[key]: value for key, value in stored.items()}
    for key, value in state.items():
        if value.is_floating_point() and value.isnan().any():
            raise InputError(f"The weight {key} in {path} holds NaN.")
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        reason = str(error).splitlines()[:2][-1].strip()
        raise InputError(f"{path} does not fit the model: {reason}") from error
    # safetensors keeps one name of a tied weight.
    filled = {wanted[key].data_ptr() for key in state if key in wanted}
    missing = [key for key in missing if wanted[key].data_ptr() not in filled]
    if missing or unexpected:
        raise InputError(
            f"{path} does not fit the model. It lacks {len(missing)} weights {missing[:3]}, and "
            f"has {len(unexpected)} that the model has not {unexpected[:3]}."
        )
    if renamed := [(key, name) for key, name in names.items() if key != name]:
        note(f"The keys of {path} differ by a prefix: {renamed[0][0]} is read as {renamed[0][1]}.")


def _renaming(keys: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """Map a checkpoint's keys to the model's, where one or both are behind a wrapper's prefix."""
    best = {key: key for key in keys}
    if set(keys) <= set(wanted):
        return best
    ours, theirs = _unwrapped(wanted), _unwrapped(keys)
    first, found = min(theirs), len(set(keys) & set(wanted))
    parts = first.split(".")
    for depth in range(len(parts)):
        prefix, rest = "".join(f"{part}." for part in parts[:depth]), ".".join(parts[depth:])
        if not all(key.startswith(prefix) for key in theirs):
            break
        for other in [key.removesuffix(rest) for key in ours if f".{key}".endswith(f".{rest}")]:
            names = {key: ours.get(other + bare[len(prefix) :]) for bare, key in theirs.items()}
            if (count := sum(map(bool, names.values()))) > found:
                best, found = {key: name or key for key, name in names.items()}, count
    return best


def _unwrapped(keys: Collection[str]) -> dict[str, str]:
    """Map each key without its wrappers to itself, unless that would merge two keys."""
    bare = {WRAPPERS.sub("", key): key for key in keys}
    return bare if len(bare) == len(keys) else {key: key for key in keys}


def is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def _read_state(path: Path) -> dict[str, Tensor]:
    with reading(path, "weights"):
        with path.open("rb") as file:
            start = file.read(9)
        if path.suffix == ".safetensors" or start[8:] == b"{":
            return read_tensors(path)[0]
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            check_expansion(sum(member.file_size for member in archive.infolist()), path)
        if is_torchscript(path):
            raise InputError(f"{path} is TorchScript, which is code. Save its state_dict().")
        try:
            state: Any = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is not a checkpoint of plain tensors, and opening anything else could "
                "run code. Save model.state_dict(), best with safetensors."
            ) from None
    if isinstance(state, Mapping):
        state = next(
            (state[key] for key in STATE_KEYS if isinstance(state.get(key), Mapping)), state
        )
    if not isinstance(state, Mapping) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()
    ):
        raise InputError(
            f"{path} holds no state dict, at its top or under {', '.join(STATE_KEYS)}."
        )
    return dict(state)
