"""Small experiments for the masking checks and for the curve of accuracy against radius."""

import torch
from torch import Tensor

from margrave.attacks.apgd import APGD
from margrave.attacks.scheduled import Plain
from margrave.attacks.square import Noise
from margrave.auditing.plan import SHORT
from margrave.auditing.runner import AttackRunner

ONE_STEP, NOISE, PLAIN = "FGSM", "Random noise", "Plain PGD"
SWEEP, HUGE = "Other radii", "A huge radius"
NAMES = {ONE_STEP, NOISE, PLAIN, SWEEP, HUGE}
FACTORS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 4.0)
SAMPLE = 128


def try_weak_attacks(runner: AttackRunner, certified: Tensor) -> None:
    """Try two attacks that should never win on survivors, and plain PGD on broken examples too."""
    survivors = runner.sample(~runner.state.broken & ~certified, SAMPLE)
    runner.run(ONE_STEP, Plain(steps=1), survivors, unaided=True)
    runner.run(NOISE, Noise(queries=20), survivors)
    sample = runner.sample(runner.correct & ~certified, SAMPLE)
    radii = torch.full((len(sample),), runner.threat.radius, dtype=torch.float64)
    runner.run(PLAIN, Plain(), sample, radii=radii, unaided=True)


def try_other_radii(runner: AttackRunner, proved: Tensor) -> None:
    """Attack one sample afresh at several radii, except within the radii ``proved``."""
    sample = runner.sample(runner.correct, SAMPLE)
    radii = runner.threat.radius * torch.tensor(FACTORS, dtype=torch.float64)
    examples, radii = sample.repeat(len(radii)), radii.repeat_interleave(len(sample))
    unproved = radii > proved[examples]
    runner.run(SWEEP, SHORT, examples[unproved], radii=radii[unproved], start="input")


def try_a_huge_radius(runner: AttackRunner) -> None:
    """Give each example a ball that surely holds a wrong answer: an input of another class."""
    everyone = torch.ones_like(runner.correct)
    pool, examples = runner.sample(everyone, SAMPLE), runner.sample(runner.correct, 32)
    predictions = runner.clean.predictions
    differs = predictions[examples, None] != predictions[pool]
    examples, others = examples[differs.any(1)], pool[differs[differs.any(1)].byte().argmax(1)]
    if runner.threat.is_restricted:  # No radius may be enough to reach the other input.
        inputs, goals = (runner.split.batch(each)[0] for each in (examples, others))
        reachable = runner.threat.within_categories().permits(goals, inputs)
        examples, others = examples[reachable], others[reachable]
    radii = torch.zeros(len(examples), dtype=torch.float64)
    for job, pair in enumerate(torch.stack([examples, others], 1)):
        radii[job] = 2 * float(runner.threat.size(runner.split.batch(pair)[0].diff(dim=0)))
    attack = APGD(steps=30, loss="margin")
    runner.run(HUGE, attack, examples, targets=predictions[others], radii=radii, start="input")


def accuracy_curve(runner: AttackRunner, proved: Tensor) -> list[tuple[float, float]]:
    """Return (radius, attacked accuracy) pairs: exact at 0 and at the threat, else estimated.

    At another radius, the sample speaks only for the examples whose fate is unknown there.
    """
    state, threat, total = runner.state, runner.threat, len(runner.correct)
    curve = [(0.0, int(runner.correct.sum()) / total)]
    if SWEEP not in state.stages:
        exact = (threat.radius, int((~state.broken).sum()) / total)
        return [*curve, exact] if threat.radius else curve
    sampled = torch.zeros_like(state.broken).index_fill(0, state.stages[SWEEP].examples, True)
    for factor in FACTORS:
        radius = factor * threat.radius
        standing = runner.correct if factor < 1 else ~state.broken
        unknown = standing & (radius > proved) & (state.broken | (factor > 1))
        fallen = (state.distances <= radius)[unknown & sampled]
        lost = int(unknown.sum()) * float(fallen.double().mean()) if len(fallen) else 0.0
        accuracy = (int(standing.sum()) - lost) / total
        curve.append((radius, min(accuracy, curve[-1][1])))
    return curve
