"""``margrave train``."""

from margrave.cli import options as flags


def train(training: flags.Training, job: flags.Job) -> None:
    """Train a model, and keep it in a run folder."""
    from margrave.cli.output import resumable, show
    from margrave.cli.planning import plan_run
    from margrave.runs.starting import starting_from
    from margrave.runs.training import train_recipe

    resume, overwrite = training.resume, training.overwrite
    with starting_from(training.model):
        recipe, data, out = plan_run(training, job)
        with resumable():
            history = train_recipe(
                recipe, out, data=data, device=job.device, resume=resume, overwrite=overwrite
            ).history
    seconds = sum(row["seconds"] for row in history)
    result = {
        "folder": str(out),
        "epochs": len(history),
        "seconds": seconds,
        "last_epoch": history[-1],
    }
    epochs = "1 epoch" if len(history) == 1 else f"{len(history)} epochs"
    show(result, [f"Trained for {epochs} in {seconds:.0f} s: {out}"], as_json=job.as_json)
