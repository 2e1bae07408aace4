"""``margrave train``."""

from margrave.cli import options as flags
from margrave.cli.output import resumable, show


def train(
    recipe: flags.Recipe = None,
    data: flags.Data = None,
    out: flags.Out = None,
    sets: flags.Set = None,
    norm: flags.Norm = None,
    radius: flags.Radius = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    resume: flags.Resume = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Train a model, and keep it in a run folder."""
    from margrave.cli.planning import overrides_of, plan_training
    from margrave.core.devices import choose_device
    from margrave.runs.folder import default_folder
    from margrave.runs.training import train_recipe

    choose_device(device)
    overrides = overrides_of(sets, data=data, norm=norm, radius=radius, seed=seed)
    name, checked, loaded = plan_training(recipe, overrides)
    out = out or default_folder(name, reuse=resume or overwrite)
    with resumable():
        history = train_recipe(
            checked, out, data=loaded, device=device, resume=resume, overwrite=overwrite
        ).history
    seconds = sum(row["seconds"] for row in history)
    result = {
        "folder": str(out),
        "epochs": len(history),
        "seconds": seconds,
        "last_epoch": history[-1],
    }
    epochs = "1 epoch" if len(history) == 1 else f"{len(history)} epochs"
    show(result, [f"Trained for {epochs} in {seconds:.0f} s: {out}"], as_json=as_json)
