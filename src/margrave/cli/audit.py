"""``margrave audit``."""

from margrave.cli import options as flags
from margrave.cli.output import conclude, resumable


def audit(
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
    resume: flags.Resume = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Attack the model, to find a ceiling on its accuracy within the threat's radius."""
    from margrave.cli.request import judge_for, model_source, read_request, read_subject

    request = read_request(sets, data=data, norm=norm, radius=radius, limit=limit, effort=effort)
    subject = read_subject(model, weights, mean, std, device)
    if seed is not None and subject.training.needs_seed:
        # Nothing else tells which examples are for testing, so it means what it does in certify.
        request = request.model_copy(update={"data": {"seed": seed} | request.data})
    source = model_source(model, weights, mean, std)
    with (
        resumable(),
        judge_for(subject, source, request, out, resume=resume, overwrite=overwrite) as judge,
    ):
        # The certificate follows the audit in whatever --set does not say of it.
        proof = request.certify.model_copy(
            update=request.audit.model_dump() | request.certify.model_dump(exclude_unset=True)
        )
        made = judge.audit(request.audit, proof, seed=seed or 0, resume=resume)
        result = judge.result(made, report=True)
    conclude(result, require, "attacked", as_json=as_json)
