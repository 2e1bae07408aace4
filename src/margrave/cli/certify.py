"""``margrave certify``."""

from margrave.cli import options as flags
from margrave.cli.output import conclude


def certify(
    model: flags.Model,
    data: flags.Data = None,
    out: flags.Out = None,
    sets: flags.Set = None,
    norm: flags.Norm = None,
    radius: flags.Radius = None,
    limit: flags.Limit = None,
    effort: flags.Effort = None,
    require: flags.Require = None,
    weights: flags.Weights = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Prove a floor under the accuracy within the threat's radius."""
    from margrave.cli.request import judge_for, model_source, read_request, read_subject

    uses = ("data.", "threat.", "certify.")
    request = read_request(
        sets, uses, data=data, norm=norm, radius=radius, limit=limit, effort=effort, seed=seed
    )
    subject = read_subject(model, weights, mean, std, device)
    source = model_source(model, weights, mean, std)
    with judge_for(subject, source, request, out, resume=False, overwrite=overwrite) as judge:
        result = judge.result(judge.certify(request.certify), report=True)
    conclude(result, require, "certified", as_json=as_json)
