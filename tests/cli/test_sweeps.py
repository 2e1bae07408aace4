"""A sweep applies every setting, shows its caveats, and never reprints what no longer holds."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from margrave.core.errors import InputError, MargraveWarning
from margrave.recipes.grids import read_sweep
from margrave.reporting.sweep import table_of
from margrave.runs import sweeps

RECIPE = """
data = { source = "rows.csv", label = "kind" }
model = { dense_width = 4, dense_depth = 1 }
threat = { radius = 0.1 }
optimizer = { lr = 0.05 }
train = { epochs = 3, batch_size = 16 }
certify = { effort = "quick" }
audit = { effort = "quick" }
"""
SWEEP = ("sweep", "small.toml", "--seeds", 1, "--out", "sweep")


def write_rows(name, seed=0):
    values = np.random.default_rng(seed).normal(size=(80, 2))
    lines = [f"{a + 4 * (n % 2):.3f},{b:.3f},{'xy'[n % 2]}" for n, (a, b) in enumerate(values)]
    Path(name).write_text("\n".join(["a,b,kind", *lines]))


@pytest.fixture(autouse=True)
def inputs(margrave):
    write_rows("rows.csv")
    Path("small.toml").write_text(RECIPE)


@pytest.fixture
def no_pages(monkeypatch):
    """Drawing the plots takes longer than these runs."""
    monkeypatch.setattr(sweeps, "write_sweep_page", lambda *arguments: None)


def radii(*grid, name="small.toml", **options):
    points = read_sweep(name, grid, 1, options, options)
    return [point.recipes[0].threat.radius for point in points]


def test_grid_flags_on_one_key_add_up_and_take_fractions():
    assert radii("threat.radius=1/4,0.5", "threat.radius=0.5,2") == [0.25, 0.5, 2]


def test_a_setting_that_the_grid_would_silence_is_refused(margrave):
    error = margrave(*SWEEP, "--grid", "threat.radius=1,2", "--radius", 3, code=2).error
    assert "threat.radius is set on the command line" in error


def test_a_sweep_file_whose_dotted_keys_lack_quotes():
    Path("s.toml").write_text(
        'recipe = "small.toml"\n[set]\ntrain.epochs = 1\n[grid]\nthreat.radius = [1, "1/2"]'
    )
    with pytest.warns(MargraveWarning, match="loses train.batch_size"):
        assert radii(name="s.toml") == [1, 0.5]


def test_an_endless_sweep_is_refused_at_once():
    with pytest.raises(InputError, match="limit is 10,000"):
        read_sweep("digits", [], 10**20, {})


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("model.dense_width=16,15,8", "Bad value 15 for dense_width"),
        ("optimizer.name=adam,condlr", "low-rank"),
        ("optimizer.name=adam,condlr", "With optimizer.name"),
        ("train.select=last,estimated,estimatd", "train.select"),
        ("data.source=rows.csv,gone.csv", "gone.csv"),
        ("model.width=8,16", "model.width changes nothing"),
        ("model.neck=patch,pool", "model.neck changes nothing"),
        ("certify.limit=1000,2000", "certify.limit changes nothing"),
        ("threat.radius=0.5,1/2", "threat.radius changes nothing"),
    ],
)
def test_every_point_is_checked_before_any_trains(margrave, grid, cause):
    assert cause in margrave(*SWEEP, "--grid", grid, code=2).error
    assert not Path("sweep").exists()


def test_a_grid_over_the_model_that_init_fixes_is_refused(margrave):
    margrave("train", "small.toml", "--out", "first")
    flags = ("--set", "train.init=first", "--grid", "model.dense_width=8,64")
    assert "beside train.init" in margrave(*SWEEP, *flags, code=2).error


@pytest.mark.filterwarnings("default")
def test_points_that_an_axis_leaves_alike_are_named(margrave, no_pages):
    grid = ("--grid", "model.layer=bro,aol", "--grid", "model.rank_ratio=0.25,0.5")
    error = margrave(*SWEEP, *grid, "--limit", 2, "--set", "train.epochs=1").error
    assert error.count("is the same run") == 1
    assert "#4 (model.layer aol, model.rank_ratio 0.5) is the same run as #3" in error


def test_counts_and_warnings_reach_the_terminal_the_json_and_the_page(margrave, monkeypatch):
    judged = sweeps.train_and_judge
    masked = {"warnings": ["Gradients look <masked>."]}
    monkeypatch.setattr(sweeps, "train_and_judge", lambda *a, **k: judged(*a, **k) | masked)
    command = (*SWEEP, "--set", "audit.limit=4")
    shown = margrave(*command)
    assert "| 16 | 4 | 2 |" in shown.output
    (row,) = margrave(*command, "--resume", "--json").json["rows"]
    assert (row["examples"], row["audited_examples"]) == (16, 4)
    page = Path("sweep/report.html").read_text()
    for place in (shown.error, " ".join(row["warnings"]), page):
        assert "Gradients look" in place
        assert "16 examples and the attacked accuracy of 4" in place
    assert "<masked>" not in page


def test_floors_round_down_and_ceilings_up():
    row = {"choices": {}, "runs": ["a"], "diverged": 0, "warnings": [], "examples": 60}
    row |= {"audited_examples": 60, "parameters": None, "training_seconds": None}
    for name, mean in (("clean", 37 / 60), ("certified", 37 / 60), ("attacked", 38 / 60)):
        row[f"{name}_accuracy"] = {"mean": mean, "spread": None}
    assert table_of([row])[1][1:4] == ["61.7", "61.6", "63.4"]


def test_a_second_sweep_keeps_out_of_a_folder_in_use(margrave):
    with FileLock("sweep/.lock"):
        assert "Another process" in margrave(*SWEEP, "--resume", code=2).error
    assert not Path("sweep/sweep.json").exists()


@pytest.mark.parametrize(
    "runs", [None, [], {"a": 1}, {"a": {}}, {"a": {"clean_accuracy": "high"}}], ids=str
)
def test_a_damaged_index_is_named(margrave, runs):
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text(json.dumps({"version": 1, "runs": runs}))
    assert "sweep.json is damaged" in margrave(*SWEEP, "--resume", code=2).error


def test_a_resumed_sweep_knows_its_data_by_content(margrave, no_pages):
    first = margrave(*SWEEP, "--json").json["rows"]
    Path("rows.csv").rename("moved.csv")
    again = margrave(*SWEEP, "--resume", "--json", "--data", "moved.csv")
    assert again.json["rows"] == first
    assert "Run 1" not in again.error

    write_rows("rows.csv", seed=1)
    assert "changed" in margrave(*SWEEP, "--resume", code=2).error
    (other,) = margrave(*SWEEP, "--resume", "--json", "--data", Path("rows.csv").resolve()).json[
        "rows"
    ]
    assert other["runs"] != first[0]["runs"]


def test_a_resumed_sweep_judges_changed_weights_again(margrave, no_pages):
    command = (*SWEEP, "--grid", "optimizer.lr=0.05,1e-9", "--json")
    good, idle = margrave(*command).json["rows"]
    assert good["clean_accuracy"] != idle["clean_accuracy"]
    shutil.copy(*(Path("sweep", row["runs"][0], "model.safetensors") for row in (idle, good)))
    again = margrave(*command, "--resume")
    assert [row["clean_accuracy"] for row in again.json["rows"]] == [idle["clean_accuracy"]] * 2
    assert "Run 1 of" in again.error
    assert "Run 2 of" not in again.error
