"""IBP, MTL-IBP and SABR on an example worked by hand, and Fast IBP's parts."""

import copy
import math

import pytest
import torch
from reference_models import two_unit_network
from small_runs import small_recipe
from torch import nn

import margrave as mg
from margrave.attacks import Candidates
from margrave.core.errors import MargraveWarning
from margrave.estimates.interval_rules import Box
from margrave.estimates.intervals import IntervalNetwork
from margrave.objectives import IBP, MTLIBP, SABR, Objective
from margrave.objectives.step import Progress
from margrave.runs.training import train_recipe
from margrave.training.settings import Settings

INPUTS, LABELS = torch.tensor([[0.5, 0.4]], dtype=torch.float64), torch.tensor([0])
THREAT = mg.Threat("linf", 0.1)


def worst_corner(model, inputs, labels, threat, generator):
    return Candidates(inputs + threat.radius * inputs.new_tensor([-1, 1]), torch.ones(len(inputs)))


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (IBP(), 0.744397),
        (MTLIBP(alpha=0.0), 0.644397),
        (MTLIBP(alpha=0.5), 0.694397),
        (SABR(size=0.4), 0.683197),
        (SABR(size=1.0), 0.744397),
        (MTLIBP(alpha=0.0, attack_factor=2.0), softplus(0)),
        (IBP(weight=0.5, l1=0.01), 0.744397 / 2 + 0.08),
    ],
)
def test_the_worked_example(term, expected):
    objective = Objective([term], None if type(term) is IBP else worst_corner)
    loss = objective(two_unit_network(), INPUTS, LABELS, THREAT)
    assert loss.item() == pytest.approx(expected, abs=1e-6)
    assert objective.logs["units_active"] == 1


def test_intervals_see_only_their_share_of_the_batch():
    """With the other label, the second example's lead at the corner is -0.1."""
    objective = Objective([MTLIBP(alpha=0.5, bounded_share=0.3)], worst_corner)
    loss = objective(two_unit_network(), INPUTS.repeat(2, 1), torch.tensor([0, 1]), THREAT)
    attacked = (softplus(-0.1) + softplus(0.1)) / 2
    assert loss.item() == pytest.approx((attacked + 0.744397) / 2, abs=1e-6)


def test_with_attacked_statistics_only_the_adversarys_batch_meets_batch_norm():
    torch.manual_seed(0)
    model = mg.models.ibp_net((2,), 2, convolutions=[], widths=[5]).double()
    inputs, labels = 0.2 + 0.6 * torch.rand(8, 2).double(), torch.arange(8) % 2
    twin = copy.deepcopy(model)
    points = worst_corner(twin, inputs, labels, THREAT, None).points
    expected = torch.nn.functional.cross_entropy(twin(points), labels)
    objective = Objective([MTLIBP(alpha=0.0, statistics="attacked")], worst_corner)
    loss = objective(model, inputs, labels, THREAT)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))


def test_autocast_keeps_a_radius_that_bfloat16_would_lose():
    """Beside hidden values of 0.3 and 0.4, its steps are 0.002."""
    network = IntervalNetwork(two_unit_network().float(), (2,))
    inputs = INPUTS.float()
    with torch.autocast("cpu", torch.bfloat16):
        wide, point = (
            network(Box(inputs, torch.full_like(inputs, radius)), LABELS).margins[0, 1].item()
            for radius in (1e-4, 0)
        )
    # The rounded centres cancel, which leaves the spread (|1| + |1|) · 2 · radius.
    assert point - wide == pytest.approx(4e-4, rel=0.02)


def test_sabr_shrinks_only_unstable_units():
    """At radius 0.175 the units span [-0.05, 0.65] and [0.05, 0.75], and the rival is class 0."""
    objective = Objective([SABR(size=1.0, shrink=0.8)], worst_corner)
    loss = objective(two_unit_network(), INPUTS, 1 - LABELS, THREAT.at(0.175))
    assert loss.item() == pytest.approx(softplus(0.8 * 0.65 + 0.75 - 0.4))
    assert objective.logs["units_unstable"] == 0.5


def test_the_regularisers_by_hand_and_their_fading():
    """Radii grow fivefold. The centres 3 and -1 are active and dead, and equally far from 1."""
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 2))
    model[0].weight.data.fill_(5), model[0].bias.data.copy_(torch.tensor([0.5, -3.5]))
    objective, inputs = Objective([IBP(weight=0.0)]), torch.tensor([[0.5]])
    for ramp in (0.25, 1.0):
        loss = objective(model, inputs, LABELS, THREAT, progress=Progress(ramp=ramp))
        assert loss.item() == pytest.approx(0.5 * (1 - ramp) * ((1 - 2 / 5) + (1 - 2 / 3)))


@pytest.mark.parametrize(("bias", "radius"), [(9.0, 0.1), (-9.0, 0.1), (0.0, 0.0)])
def test_one_sided_layers_leave_the_gradients_finite(bias, radius):
    model = two_unit_network()
    model[0].bias.data.fill_(bias)
    Objective([IBP()])(
        model, INPUTS, LABELS, THREAT.at(radius), progress=Progress(ramp=0)
    ).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


def test_the_initial_weights_keep_radii_level():
    weight = mg.models.ibp_net((64, 2, 2), 2, convolutions=[[256, 3, 1]], widths=[])[1].weight
    assert weight.std().item() == pytest.approx(0.004352, rel=0.01)
    assert 576 * weight.abs().mean().item() / 2 == pytest.approx(1, rel=0.01)


def test_the_ramp():
    settings = Settings(ramp=0.4, radius_schedule=[(0.0, 2.0)])
    found = [settings.radius_factor(0.4 * t) / 2 for t in (0.125, 0.25, 0.5, 1, 2)]
    assert found == pytest.approx([1 / 208, 1 / 13, 5 / 13, 1, 1])


def test_training_certifies_and_keeps_an_epoch_after_the_ramp(tmp_path):
    data, threat = mg.load_data("digits"), mg.Threat("linf", 0.08)
    model = mg.models.ibp_net((1, 8, 8), 10, convolutions=[], widths=[64])
    options = {"epochs": 8, "batch_size": 64, "ramp": 0.5, "out": tmp_path / "run"}
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    run = mg.train(
        model, data, threat, objective=Objective([IBP()]), optimizer=optimizer, **options
    )
    certificate = mg.certify(model, data.validation, threat, effort="quick")
    assert certificate.certified_accuracy > 0.6 > certificate.global_certified_accuracy
    best = max(row["validation_estimated_accuracy"] for row in run.history[4:])
    assert certificate.certified_accuracy == pytest.approx(best, abs=0.01)
    page = mg.report(run, tmp_path / "page.html").read_text()
    assert "% unstable" in page and "collapsed" not in page


def test_a_collapse_is_a_warning_in_the_log_and_the_report(tmp_path, capsys):
    model = mg.models.mlp((1, 8, 8), 10, widths=[4])
    model[2].bias.data.fill_(-100)
    options = {"objective": Objective([IBP()]), "epochs": 2, "limit": 128, "out": tmp_path / "run"}
    with pytest.warns(MargraveWarning, match=r"constant classifier.*100% dead.*train.ramp") as seen:
        run = mg.train(model, mg.load_data("digits"), THREAT, **options)
    assert len(seen) == 1
    assert "constant classifier" in mg.report(run, tmp_path / "page.html").read_text()


@pytest.mark.parametrize("term", ["mtl_ibp", "sabr"])
def test_the_terms_train_with_condlr_and_an_attack_that_stops_early(term):
    adversary = {"name": "pgd", "steps": 3, "stop_after": 0}
    objective = {"terms": {term: {}}, "adversary": adversary}
    threat = {"norm": "linf", "radius": 0.01}
    first, *_, last = train_recipe(
        small_recipe("condlr", objective=objective, threat=threat), None
    ).history
    assert last["loss"] < first["loss"] and last["stopped_early"] > 0
