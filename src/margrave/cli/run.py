"""``margrave run``."""

from margrave.cli import options as flags
from margrave.cli.output import conclude, resumable


def run(
    recipe: flags.Recipe = None,
    data: flags.Data = None,
    out: flags.Out = None,
    sets: flags.Set = None,
    norm: flags.Norm = None,
    radius: flags.Radius = None,
    limit: flags.Limit = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    effort: flags.Effort = None,
    require: flags.Require = None,
    resume: flags.Resume = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Train, certify, audit and report.

    --require applies to the certified accuracy or, if the model cannot be bounded, the attacked.
    """
    from margrave.cli.planning import overrides_of, plan_training
    from margrave.core.devices import choose_device
    from margrave.runs.folder import default_folder
    from margrave.runs.pipeline import train_and_judge

    choose_device(device)
    overrides = overrides_of(
        sets, data=data, norm=norm, radius=radius, seed=seed, limit=limit, effort=effort
    )
    name, checked, loaded = plan_training(recipe, overrides)
    out = out or default_folder(name, reuse=resume or overwrite)
    with resumable():
        result = train_and_judge(
            checked, loaded, out, device, resume=resume, overwrite=overwrite, report=True
        )
    conclude(result, require, None, as_json=as_json)
