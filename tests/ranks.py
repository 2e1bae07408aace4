"""Train and judge with every method, and save what this process ends with. Run by torchrun."""

import sys
from pathlib import Path

import torch
from small_runs import METHODS, small_recipe

import margrave as mg
from margrave.core import collectives
from margrave.core.files import write_tensors
from margrave.recipes import building


def run_everything(out):
    data = mg.load_data("digits")
    for method in METHODS:
        # A random start is drawn by each process for its own examples.
        start = {"objective__adversary__start": "none"} if method == "fat" else {}
        recipe = small_recipe(method, **start)
        threat = building.build_threat(recipe, data)
        model = building.build_model(recipe, data, mg.load).double()
        run = mg.train(
            model,
            data,
            threat,
            objective=building.build_objective(recipe, model, threat, mg.load),
            optimizer=building.build_optimizer(recipe, model),
            augment={"crop": 1},
            device="cpu",
            **recipe.train.model_dump(exclude={"init"}) | {"select": "last"},
        )
        logged = [run.history[-1][name] for name in ("loss", "validation_clean_accuracy")]
        results = {**model.state_dict(), "logged": torch.tensor(logged, dtype=torch.float64)}
        if method == "crm":
            audit = mg.audit(model, data.test.subset(slice(21)), threat.at(0.05), effort="quick")
            certificate = mg.certify(model, data.test, threat.at(0.05), effort="quick")
            results |= {"broken": audit.broken, "radii": certificate.radii}
        write_tensors(out / f"{method}-{collectives.rank()}.safetensors", results)


if __name__ == "__main__":
    run_everything(Path(sys.argv[1]))
