"""``margrave certify``."""

from margrave.cli import options as flags


def certify(
    model: flags.Model,
    job: flags.Judging,
    require: flags.Require = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Prove a floor under the accuracy within the threat's radius."""
    from margrave.cli.output import conclude
    from margrave.cli.request import judge_for, read_request

    request = read_request(uses=("data.", "threat.", "certify."), **vars(job))
    with judge_for(model, job, request, resume=False, overwrite=overwrite) as judge:
        result = judge.result(judge.certify(request.certify), report=True)
    conclude(result, require, "certified", as_json=job.as_json)
