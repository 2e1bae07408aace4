"""Run the points of a sweep, each in its own run folder, and sum them up."""

import hashlib
import json
import statistics
from pathlib import Path
from typing import Any

from margrave.core.collectives import on_main
from margrave.core.errors import InputError, TrainingError
from margrave.core.files import read_json, write_json
from margrave.core.progress import note
from margrave.data.split import Data
from margrave.recipes.building import build_data
from margrave.recipes.grids import Point
from margrave.recipes.schema import Recipe
from margrave.reporting.sweep import FIGURES, write_sweep_page
from margrave.runs.folder import VERSION
from margrave.runs.whole import train_and_judge


def run_sweep(
    points: list[Point], out: Path, device: str | None, *, resume: bool
) -> list[dict[str, Any]]:
    """Return one row for each point, with the mean and spread of each figure over its seeds.

    A run is named by a hash of its recipe, so a resumed sweep may add values or seeds.
    """
    loaded: dict[str, Data] = {}

    def data_for(recipe: Recipe) -> Data:
        key = recipe.data.model_dump_json(exclude={"augment", "generated"})
        if key not in loaded:
            loaded.clear()
            loaded[key] = build_data(recipe)
        return loaded[key]

    data_for(points[0].recipes[0])
    done = on_main(lambda: _finished_runs(out, resume))
    jobs = [(point, recipe) for point in points for recipe in point.recipes]
    for number, (point, recipe) in enumerate(jobs, 1):
        if (name := _name(recipe)) in done:
            continue
        settings = "".join(f"{axis} {label}, " for axis, label in point.choices.items())
        note(f"Run {number} of {len(jobs)}: {settings}seed {recipe.train.seed}")
        try:
            done[name] = train_and_judge(
                recipe, data_for(recipe), out / name, device, resume=True, overwrite=False
            )
        except TrainingError as error:
            note(str(error))
            done[name] = {"diverged": True}
        on_main(lambda: write_json(out / "sweep.json", {"version": VERSION, "runs": done}))
    rows = [_row(point, done) for point in points]
    record = {"version": VERSION, "rows": rows, "runs": done}
    on_main(lambda: write_json(out / "sweep.json", record, indent=2))
    on_main(lambda: write_sweep_page(out.resolve().name, rows, out / "report.html"))
    return rows


def _name(recipe: Recipe) -> str:
    return hashlib.sha256(json.dumps(recipe.values(), sort_keys=True).encode()).hexdigest()[:12]


def _finished_runs(out: Path, resume: bool) -> dict[str, dict[str, Any]]:
    index = out / "sweep.json"
    if index.exists() and resume:
        return dict(read_json(index, version=VERSION)["runs"])
    if out.is_file() or any(out.glob("*")):
        raise InputError(f"{out} is not empty. Choose another --out, or continue with --resume.")
    write_json(index, {"version": VERSION, "runs": {}})
    return {}


def _row(point: Point, done: dict[str, dict[str, Any]]) -> dict[str, Any]:
    names = [_name(recipe) for recipe in point.recipes]
    results = [done[name] for name in names]
    row = {
        "choices": point.choices,
        "runs": names,
        "diverged": sum("diverged" in r for r in results),
    }
    for figure in FIGURES:
        values = [result[figure] for result in results if result.get(figure) is not None]
        spread = statistics.stdev(values) if len(values) > 1 else None
        row[figure] = {"mean": statistics.fmean(values), "spread": spread} if values else None
    return row
