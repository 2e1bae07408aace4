"""Each tutorial runs from its page alone, with its sizes made small."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from installing import installer

FOLDER = Path(__file__).parents[1] / "docs" / "tutorials"


@pytest.fixture
def follow(margrave, tmp_path, monkeypatch):
    """Do as a reader does: save the blocks that name a file, and run the others in order."""
    installing = installer(tmp_path / "site", monkeypatch)
    install = next(installing)

    def command(line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "margrave":
            return margrave(*arguments, code=3 if "# exit code 3" in line else 0).output
        assert (program, *arguments) == ("pip", "install", "./lab")
        project = tomllib.loads(Path("lab/pyproject.toml").read_text())["project"]
        assert project["entry-points"] == {"margrave.plugins": {"parts": "lab_parts"}}
        return install(Path("lab/lab_parts.py").read_text())

    def follow(name, smaller):
        text, outputs, names = (FOLDER / name).read_text(encoding="utf-8"), [], {}
        for old, new in smaller.items():
            assert old in text
            text = text.replace(old, new)
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
            if file := re.match(r"# (\S+\.\w+)\n", block):
                Path(file[1]).parent.mkdir(exist_ok=True)
                Path(file[1]).write_text(block, encoding="utf-8")
            elif language == "python":
                exec(compile(block, name, "exec"), names)
            elif language == "sh":
                outputs += map(command, block.replace("\\\n", "").splitlines())
        return outputs, names

    yield follow
    next(installing, None)


def results(run):
    return json.loads(Path("runs", run, "results.json").read_text())


def test_table(follow):
    smaller = {
        "range(3000)": "range(600)",
        "--out runs/claims \\": "--out runs/claims --set train.epochs=12 --effort quick \\",
        "--require-each 0.7": "--effort quick --require-each 0.01",
        "--require-each 0.8": "--effort quick --require-each 0.8",
    }
    outputs, _ = follow("table.md", smaller)
    assert "frozen: age" in results("claims")["rules"]
    assert any("CL-599" in each for each in outputs)


def test_onnx(follow):
    smaller = {"--out runs/vendor": "--out runs/vendor --limit 12", "0.85": "0.5"}
    follow("onnx.md", smaller)
    found = results("vendor")
    assert 0 < found["certified_accuracy"] <= found["attacked_accuracy"] < found["clean_accuracy"]


def test_compare(follow):
    smaller = {
        "seeds = 3": "seeds = 1",
        "dense_width = 64": "dense_width = 16",
        '"train.epochs" = 20': '"train.epochs" = 1',
        ', "cholesky"]': "]",
        "--out runs/layers": "--out runs/layers --limit 12",
        "dense_width=64": "dense_width=16 --set train.epochs=2",
        '"digits").test': '"digits").test.sample(12)',
        "attacks=[Blend()]": 'effort="quick", attacks=[Blend()]',
    }
    outputs, names = follow("compare.md", smaller)
    assert "| spectral |" in outputs[1] and "| bro |" in outputs[1]
    assert names["audit"].attacked_accuracy <= names["audit"].clean_accuracy


def test_photos(follow, real_data):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("microsoft/resnet-18", "model.safetensors")
    except Exception as error:  # Which one depends on the hub's version and on the network.
        pytest.skip(f"the model hub is out of reach: {error}")
    few = "--set train.epochs=1 --set pretrained.size=32 --set smoothing.max_draws=600"
    smaller = {
        '"cifar10"': repr(str(real_data / "cifar-10-batches-bin")),
        "data.train, 1000": "data.train, 60",
        "data.test, 500": "data.test, 3",
        "--out runs/photos": f"--out runs/photos {few} --effort quick",
        "ship/0002.png": "ship/0002.png --set smoothing.draws=32",
    }
    outputs, _ = follow("photos.md", smaller)
    assert results("photos")["smoothed_certified_accuracy"] is not None
    assert "0000.png" in outputs[-1]
