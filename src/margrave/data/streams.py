"""Examples that are given in Python: arrays, a ``Dataset`` or a ``DataLoader``."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from margrave.core.errors import InputError
from margrave.core.tensors import precise, raw_bytes
from margrave.data.disk import rows_in
from margrave.data.storage import cache_folder, keeping

BATCH_SIZE = 32
IN_MEMORY_BYTES = 2**25
ONE_TENSOR = (
    "margrave changes one tensor of real numbers by a small amount, so it cannot judge a model "
    "that takes several. Wrap the model so that it takes one, and holds the others fixed."
)


def checked_pair(raw_inputs: Any, raw_labels: Any) -> tuple[Tensor, Tensor]:
    """Return float inputs and int64 labels on the CPU. Arrays and tensors are not copied."""
    labels = _tensor(raw_labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if _holds_several(raw_inputs, labels):
        raise InputError(f"The inputs are a {type(raw_inputs).__name__} of tensors. {ONE_TENSOR}")
    inputs = _tensor(raw_inputs)
    if inputs.ndim < 2 or labels.shape != inputs.shape[:1]:
        raise InputError(
            f"Inputs of shape {tuple(inputs.shape)} need a batch axis and one label each, "
            f"but the labels have shape {tuple(labels.shape)}."
        )
    if labels.is_floating_point() and not (labels == labels.round()).all():
        raise InputError("Labels must be whole numbers that count classes from 0.")
    if not inputs.is_floating_point():
        advice = (
            "Divide 8-bit pixels by 255 first."
            if inputs.dtype == torch.uint8
            else "Tokens and other indices cannot change by a small amount, so they can be neither "
            "attacked nor certified: judge the model from its embeddings on. Convert measurements "
            "with .float()."
        )
        raise InputError(f"Inputs must be floats, not {inputs.dtype}. {advice}")
    return inputs, labels.long()


def spooled(examples: Dataset[Any] | DataLoader[Any]) -> tuple[Tensor, Tensor]:
    """Read all batches once, and return the stored inputs of a split and their labels.

    Inputs that are 8-bit pixels are kept as bytes. Many inputs go to a mapped temporary file.
    """
    spool, labels = _Spool(), []
    # A fixed seed gives every call and process the same order, and spares the caller's state.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for batch in _batches(_loader(examples)):
            inputs, batch_labels = checked_pair(*_as_pair(batch))
            spool.append(inputs)
            labels.append(batch_labels.clone())
    if not labels:
        raise InputError("A Dataset or DataLoader must give at least one (inputs, labels) pair.")
    return spool.joined(), torch.cat(labels)


def as_pixels(floats: Tensor) -> Tensor:
    """Return the nearest bytes. Divided by 255, they equal ``floats`` where those are pixels."""
    return (floats * 255).round_().nan_to_num_().clamp_(0, 255).to(torch.uint8)


def _loader(examples: Dataset[Any] | DataLoader[Any]) -> DataLoader[Any]:
    if not isinstance(examples, DataLoader):
        return DataLoader(examples, BATCH_SIZE)
    sampler = examples.sampler
    only_shuffles = (
        type(examples) is DataLoader
        and type(sampler) is RandomSampler
        and not (sampler.replacement or examples.drop_last)
        and sampler.num_samples == len(sampler.data_source)
    )
    if not only_shuffles:
        return examples
    # Without the shuffling, result number n belongs to the data set's example number n.
    kept = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context", "timeout")
    settings = {name: getattr(examples, name) for name in kept}
    return DataLoader(examples.dataset, examples.batch_size, **settings)


def _batches(loader: DataLoader[Any]) -> Iterator[Any]:
    try:
        yield from loader
    except RuntimeError as error:
        if "equal size" not in str(error):
            raise
        raise InputError(f"All inputs must have one shape. Resize or pad them: {error}") from error


def _as_pair(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    several = isinstance(batch, Mapping | tuple | list)
    rest = f" of {len(batch)} items. {ONE_TENSOR}" if several else "."
    raise InputError(
        f"A Dataset or DataLoader must give (inputs, labels) pairs, not a {type(batch).__name__}"
        + rest
    )


def _holds_several(inputs: Any, labels: Tensor) -> bool:
    """Tell the several inputs of one model from a list that has one input for each label."""
    if isinstance(inputs, Mapping):
        return True
    if not isinstance(inputs, tuple | list) or not 1 < len(inputs) != labels.numel():
        return False
    return all(getattr(each, "shape", ())[:1] == labels.shape[:1] for each in inputs)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    try:
        array = np.asarray(values, order="C")
        if array.dtype.kind not in "SU":
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Inputs and labels must each be one array of numbers, of one shape: {error}"
        ) from error
    raise InputError(
        "Inputs and labels must be arrays of numbers, not text. Number the classes from 0; "
        "text itself can be neither attacked nor certified."
    )


class _Spool:
    """Batches of inputs, in memory while they are few and then in a file that has no name."""

    def __init__(self) -> None:
        self.held: list[Tensor] = []
        self.file: BinaryIO | None = None
        self.count = 0
        self.shape: tuple[int, ...] = ()
        self.dtype = torch.uint8

    def append(self, inputs: Tensor) -> None:
        if not self.count:
            self.shape = tuple(inputs.shape[1:])
        if inputs.shape[1:] != self.shape:
            raise InputError(
                f"All inputs must have one shape, but some have {self.shape} and others "
                f"{tuple(inputs.shape[1:])}. Resize or pad them."
            )
        if self.dtype == torch.uint8:
            pixels = as_pixels(inputs)
            if inputs.dtype == torch.float32 and torch.equal(pixels / 255, inputs):
                return self._write(pixels)
        if self.dtype != (wider := torch.promote_types(self.dtype, precise(inputs).dtype)):
            self._widen(wider)
        return self._write(inputs.to(self.dtype, copy=True))

    def joined(self) -> Tensor:
        if self.file is None:
            return torch.cat(self.held)
        with keeping("the examples", cache_folder()):
            self.file.flush()
            numpy_type = torch.empty(0, dtype=self.dtype).numpy().dtype.type
            return rows_in(self.file, (self.count, *self.shape), numpy_type)

    def _widen(self, dtype: torch.dtype) -> None:
        earlier = self.joined() if self.count else torch.empty(0)
        self.held, self.file, self.count, self.dtype = [], None, 0, dtype
        for start in range(0, len(earlier), BATCH_SIZE):
            batch = earlier[start : start + BATCH_SIZE]
            self._write((batch / 255 if batch.dtype == torch.uint8 else batch).to(dtype))

    def _write(self, batch: Tensor) -> None:
        self.held.append(batch)
        self.count += len(batch)
        if self.file is None and self.count * batch[:1].nbytes <= IN_MEMORY_BYTES:
            return
        with keeping("the examples", cache_folder()):
            if self.file is None:
                # Not the system's temporary folder, which is often itself held in memory.
                cache_folder().mkdir(parents=True, exist_ok=True)
                self.file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            for each in self.held:
                self.file.write(raw_bytes(each))
        self.held.clear()
