"""Under torchrun, each process uses the device that was asked for."""

import pytest
import torch
import torch.distributed as dist
from small_runs import small_recipe, written

from margrave.core.devices import choose_device


def test_work_on_the_cpu_leaves_the_gpu_alone(monkeypatch):
    backends = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(dist, "init_process_group", backends.append)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: pytest.fail("chose a GPU"))
    assert choose_device("cpu") == torch.device("cpu")
    assert backends == ["gloo"]


def test_a_process_takes_the_gpu_of_its_local_rank(device, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.get_device_module(device), "device_count", lambda: 4)
    assert choose_device() == choose_device(device.type) == torch.device(device.type, 3)
    assert choose_device(f"{device.type}:0") == device


def test_a_command_that_is_told_to_use_the_cpu_sends_nothing(
    margrave, monkeypatch, tmp_path, traffic
):
    monkeypatch.setenv("LOCAL_RANK", "0")
    recipe = written(small_recipe("crm", threat__radius=0.02), tmp_path)
    with traffic() as counted:
        found = margrave("run", recipe, "--device", "cpu", "--json").json
    assert counted.waits == counted.uploads == 0
    assert found["certified_accuracy"] > 0
