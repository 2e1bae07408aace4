"""``margrave certify``."""

from margrave.cli import options as flags
from margrave.cli.output import enforce, show_judgement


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
    from margrave.cli.judging import judge_for, read_request, read_subject, with_report
    from margrave.runs.results import summary

    flags.check_requirement(require)
    request = read_request(sets, data=data, norm=norm, radius=radius, limit=limit, effort=effort)
    subject = read_subject(model, weights, mean, std, device)
    with judge_for(subject, request, out, resume=False, overwrite=overwrite) as judge:
        result = with_report(judge, summary(judge.certify(request.certify), None))
    show_judgement(result, as_json=as_json)
    enforce(require, result, "certified")
