"""Runs that are killed, and resumed to the same bits."""

import multiprocessing
import os
import random
import signal
from pathlib import Path

import pytest
from killable import train_until_killed
from small_runs import METHODS, small_recipe

import margrave as mg
from margrave.core.interrupts import Interrupted
from margrave.runs.folder import RunFolder
from margrave.runs.training import train_recipe
from margrave.training.stepping import Stepper

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def figures(history):
    return [
        {name: value for name, value in row.items() if "seconds" not in name} for row in history
    ]


@pytest.mark.parametrize("method", METHODS)
def test_a_killed_run_resumes_to_the_same_bits(method, tmp_path):
    recipe = small_recipe(method, train__epochs=4, train__checkpoint_seconds=0)
    whole = train_recipe(recipe, tmp_path / "whole", device="cpu")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["margrave.runs.training", "torch._dynamo"])
    chance = random.Random(method)
    for delay in (None, chance.uniform(0.001, 0.02), None, chance.uniform(0.001, 0.02)):
        arguments = recipe, tmp_path / "killed", chance.randint(2, 3), delay
        child = processes.Process(target=train_until_killed, args=arguments)
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    resumed = train_recipe(recipe, tmp_path / "killed", device="cpu", resume=True)
    weights = [(run.folder / "model.safetensors").read_bytes() for run in (whole, resumed)]
    assert weights[0] == weights[1]
    for before, after in zip(figures(whole.history), figures(resumed.history), strict=True):
        assert after == pytest.approx(before, rel=1e-5)


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM])
def interrupted(request, tmp_path, monkeypatch):
    take_step = Stepper.__call__

    def step_and_signal(self, progress, threat):
        if progress.step == 5:
            signal.raise_signal(request.param)
        return take_step(self, progress, threat)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Stepper, "__call__", step_and_signal)
        train_recipe(small_recipe("crm"), tmp_path)
    return RunFolder(tmp_path)


def test_a_signal_saves_the_step_and_a_changed_recipe_is_named(interrupted):
    assert interrupted.checkpoints.load()["position"]["step"] == 6
    with pytest.raises(mg.MargraveError, match="not finished"):
        mg.load(interrupted.path)
    with pytest.raises(mg.MargraveError, match=r"train\.epochs was 2, and is now 3"):
        train_recipe(small_recipe("crm", train__epochs=3), interrupted.path, resume=True)


def test_a_damaged_checkpoint_points_to_the_one_before(interrupted):
    latest, previous = interrupted.checkpoints.paths
    content = bytearray(latest.read_bytes())
    content[100:300] = bytes(200)
    latest.write_bytes(content)
    with pytest.raises(mg.MargraveError, match=f"damaged.*{previous.name}"):
        train_recipe(small_recipe("crm"), interrupted.path, resume=True)
    latest.unlink()
    assert len(train_recipe(small_recipe("crm"), interrupted.path, resume=True).history) == 2


def test_a_full_disk_keeps_the_last_checkpoint(interrupted, monkeypatch):
    def full(path, content):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(mg.MargraveError, match="No space left"):
        train_recipe(small_recipe("crm"), interrupted.path, resume=True)
    assert interrupted.checkpoints.load()["position"]["step"] == 6
