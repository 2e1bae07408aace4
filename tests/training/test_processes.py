"""Several CPU processes under torchrun against one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tomli_w
from ranks import run_everything
from safetensors.torch import load_file
from small_runs import METHODS, small_recipe
from torch.testing import assert_close

TESTS = Path(__file__).parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ON_CPU = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")


def two_nodes(*command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [
        subprocess.Popen(
            [*TORCHRUN, *common, f"--node-rank={node}", *map(str, command)],
            env=ON_CPU,
            stdout=subprocess.PIPE,
        )
        for node in (0, 1)
    ]


def test_two_ranks_train_and_judge_as_one_process_does(tmp_path):
    nodes = two_nodes(TESTS / "ranks.py", tmp_path / "two")
    run_everything(tmp_path / "one")
    assert [node.wait(300) for node in nodes] == [0, 0]
    for method in METHODS:
        alone, *ranks = (
            load_file(tmp_path / run / f"{method}-{rank}.safetensors")
            for run, rank in (("one", 0), ("two", 0), ("two", 1))
        )
        assert_close(ranks[0], ranks[1], rtol=0, atol=0)
        assert_close(
            ranks[0], alone, rtol=1e-7, atol=1e-9, msg=lambda text, m=method: f"{m}: {text}"
        )


def test_a_run_resumes_after_one_rank_is_killed(tmp_path):
    recipe, out = tmp_path / "recipe.toml", tmp_path / "run"
    recipe.write_text(tomli_w.dumps(small_recipe("crm", train__epochs=10).values()))
    command = ["-m", "margrave", "run", recipe, "--out", out, "--json", "--resume"]
    launcher = subprocess.Popen([*TORCHRUN, "--nproc-per-node=2", *command], env=ON_CPU)
    while not (out / "checkpoint.pt").exists():
        assert launcher.poll() is None
        time.sleep(0.01)
    rank = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()[-1]
    os.kill(int(rank), signal.SIGKILL)
    assert launcher.wait(300) != 0
    assert not (out / "model.safetensors").exists()

    main, other = (node.communicate(timeout=300)[0] for node in two_nodes(*command))
    assert (json.loads(main)["examples"], other) == (21, b"")
    assert len((out / "metrics.jsonl").read_text().splitlines()) == 10
