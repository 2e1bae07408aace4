"""The device under test is as strict as CUDA. Otherwise the other tests would prove little."""

import pytest
import torch

from margrave.core.devices import choose_device


def test_it_is_the_default(device):
    assert choose_device() == choose_device(device.type) == device
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(3),
        lambda there: torch.ones(3)[there.long()],
        lambda there: torch.cat([there, torch.ones(3)]),
        lambda there: there.uniform_(generator=torch.Generator()),
        lambda there: there.numpy(),
    ],
)
def test_it_refuses_to_mix_devices(device, mistake):
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(3, device=device))


def test_waits_and_uploads_are_counted(device, traffic):
    there = torch.arange(3.0, device=device)
    with traffic() as counted:
        total = (there * torch.tensor(2.0)).sum()
    assert counted.waits + counted.uploads == 0
    with traffic() as counted:
        assert total.item() == 6
        there[there > 0]
        torch.ones(3).to(device)
    assert counted.waits + counted.uploads == 3
