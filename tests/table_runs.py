"""A run on a tiny table, and ways to edit it and to read what it claims."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from safetensors.torch import load_file, save_file

from margrave.reporting import page

RECIPE = {
    "data": {"source": "rows.csv"},
    "model": {"name": "mlp", "widths": [8]},
    "threat": {"radius": 0.4},
    "optimizer": {"name": "adam", "lr": 0.05},
    "train": {"epochs": 4, "batch_size": 32, "attacked_examples": 4},
    "certify": {"effort": "quick"},
    "audit": {"effort": "quick"},
}
QUICK = ("--effort", "quick")


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of a tiny command's time."""
    for name in ("radius_plot", "training_plot", "comparison_plot"):
        monkeypatch.setattr(page, name, lambda *_: "")


def table_rows(count=150, seed=0, names=("no", "yes")):
    """Classes lie side by side along the first column, and overlap a little."""
    random = np.random.default_rng(seed)
    labels = random.permutation(count) % len(names)
    values = random.normal(size=(count, 2)) * [0.35, 1] + np.outer(labels, [1, 0])
    return [(*row, names[label]) for row, label in zip(values.round(4), labels, strict=True)]


def write_table(path, rows):
    Path(path).write_text("a,b,label\n" + "".join(f"{a},{b},{label}\n" for a, b, label in rows))


def flipped(rows):
    return [(a, b, {"no": "yes", "yes": "no"}[label]) for a, b, label in rows]


def start_run(margrave, rows, command="run", *flags, code=0):
    write_table("rows.csv", rows)
    Path("table.toml").write_text(tomli_w.dumps(RECIPE))
    return margrave(command, "table.toml", "--out", "run", "--json", *flags, code=code)


def scale_last_weights(factor, path="run/model.safetensors"):
    weights = load_file(path)
    name = max(key for key in weights if key.endswith("weight"))
    save_file(weights | {name: factor * weights[name]}, path, {"version": "1"})


def stored(folder="run"):
    return json.loads(Path(folder, "results.json").read_text())


def sections(path="run/report.html"):
    """Return the text of each of a report's entries."""
    parts = re.findall(r'<article id="entry.*?</article>', Path(path).read_text("utf-8"), re.S)
    return [html.unescape(" ".join(re.sub(r"<[^>]*>", " ", part).split())) for part in parts]


def card(section, kind):
    """Return the percentage on a card, or None."""
    found = re.search(rf"{kind.capitalize()} accuracy ([\d.]+)%", section)
    return found and float(found[1])
