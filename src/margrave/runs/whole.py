"""A recipe from start to end."""

from pathlib import Path
from typing import Any

from margrave.core.devices import choose_device
from margrave.data.split import Data
from margrave.recipes.building import build_threat
from margrave.recipes.schema import Recipe
from margrave.runs.folder import RunFolder
from margrave.runs.judging import Judge
from margrave.runs.loading import load
from margrave.runs.training import train_recipe


def train_and_judge(
    recipe: Recipe, data: Data, out: Path, device: str | None, *, resume: bool, overwrite: bool
) -> dict[str, Any]:
    """Train, then judge the weights as they were stored; return the figures and the costs."""
    run = train_recipe(recipe, out, data=data, device=device, resume=resume, overwrite=overwrite)
    folder, model = RunFolder(out), load(out).to(choose_device(device))
    with folder.locked():
        judge = Judge(model, data, build_threat(recipe, data), folder)
        return judge.as_recipe_says(recipe, resume=resume) | {
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "training_seconds": sum(row["seconds"] for row in run.history),
        }
