"""These tests run on a CUDA GPU or, where there is none, on the mock device.

The mock becomes the default device of its whole process, so they have a pytest run of their own:
``pytest tests/devices``.
"""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from devices import mock_device


@pytest.fixture(scope="session", autouse=True)
def device(request):
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if any(Path(__file__).parent not in item.path.parents for item in request.session.items):
        pytest.skip("the mock device needs a run of its own: pytest tests/devices")
    if mock_device.COMPILER is None:
        pytest.skip("needs a CUDA GPU, or a C++ compiler to build the mock device")
    return mock_device.register()


@dataclass
class Traffic:
    """How often the host waited for the device, and sent it something.

    CUDA cannot tell the two apart: an upload that blocks counts as a wait, and others not at all.
    """

    waits: int = 0
    uploads: int = 0


@pytest.fixture
def traffic(device):
    """``with traffic() as counted:`` fills ``counted`` at the end of the block."""

    @contextmanager
    def on_the_mock():
        counted, counters = Traffic(), [mock_device.variable(n) for n in ("waits", "uploads")]
        before = [each.value for each in counters]
        yield counted
        counted.waits, counted.uploads = (
            each.value - start for each, start in zip(counters, before, strict=True)
        )

    @contextmanager
    def on_cuda():
        counted = Traffic()
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield counted
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counted.waits = sum("called a synchronizing" in str(each.message) for each in heard)

    return on_cuda if device.type == "cuda" else on_the_mock


@pytest.fixture
def little_memory(device):
    """``little_memory(n)`` makes the device refuse a tensor of more than n bytes."""
    if device.type == "cuda":
        pytest.skip("only the mock device runs out of memory at a chosen size")
    limit = mock_device.variable("largest_allocation")
    usual = limit.value
    yield lambda size: setattr(limit, "value", size)
    limit.value = usual
