"""Each example's largest provable radius."""

import math

import pytest
import torch
from linear_distances import linear_case, true_distances
from torch import nn

import margrave as mg
from margrave.certificates.brackets import PRECISION, Brackets
from margrave.certificates.prove import prove
from margrave.certificates.record import Certificate
from margrave.certificates.schedule import STAGES
from margrave.certificates.search import MOST_TRIALS
from margrave.core.errors import InputError
from margrave.data.split import as_split
from margrave.proofs.interval import IntervalBounds


@pytest.mark.parametrize(
    ("norm", "boxed"), [("l2", True), ("l2", False), ("linf", True), ("l1", True), ("l0", True)]
)
def test_on_a_linear_model_every_radius_is_within_3_percent_below_the_truth(
    monkeypatch, norm, boxed
):
    monkeypatch.setattr("margrave.certificates.search.FREE_ENTRIES", 0)  # Some follow the pilot.
    model, (inputs, answers) = linear_case((3, 4, 4), 5, 20, push=0.4 * (norm == "l0"))
    labels = answers.clone()
    labels[0] = (labels[0] + 1) % 5  # A radius is that of the model's own answer.
    threat = mg.Threat(norm, 1, box=(0, 1) if boxed else None)
    found = mg.certify(model, (inputs, labels), threat, search=True)
    truth = true_distances(model, inputs, norm, boxed=boxed)
    if norm == "l0":
        assert torch.equal(found.radii, truth - 1) and found.radii.max() > 1
    else:
        assert (found.radii <= truth).all() and (found.radii >= 0.97 * truth).all()
    assert torch.equal(found.certified, (truth > 1) & (labels == answers))
    assert Certificate.from_record(found.record()).search


def test_on_a_network_the_radii_are_those_at_which_plain_calls_stop_proving(monkeypatch):
    monkeypatch.setitem(STAGES, "default", [s for s in STAGES["default"] if not (s.most or s.near)])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
    inputs = torch.rand(10, 6)
    examples = inputs, model(inputs).argmax(1)
    tiny, huge = (mg.certify(model, examples, mg.Threat("linf", r), search=True) for r in (0, 0.9))
    assert torch.equal(tiny.radii, huge.radii) and not huge.certified.any()
    assert (tiny.radii > 1.2 * tiny.global_radii).all()
    radius = float(tiny.radii.median())
    plain = mg.certify(model, examples, mg.Threat("linf", 1.025 * radius))
    assert not plain.search and plain.certified.any()
    assert not plain.certified[tiny.radii <= radius].any()
    assert plain.certified[tiny.radii > 1.05 * radius].all()


def test_level_2_searches_with_the_rounding_of_each_radius():
    model, examples = linear_case((1, 4, 4), 3, 6)
    threat, examples = mg.Threat("linf", 0.01), (examples[0].half(), examples[1])
    first, second = (
        mg.certify(model.half(), examples, threat, effort="quick", level=level, search=True)
        for level in (1, 2)
    )
    assert (second.radii < first.radii).all() and (second.radii > second.global_radii).any()


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("loss", ["linear", "steep", "silent", "overstated"])
def test_brackets_close_around_the_threshold_whatever_the_losses_say(loss, whole):
    truth = torch.logspace(0.1, 4, 30, dtype=torch.float64)
    low, ceilings = torch.full_like(truth, 0.5), torch.full_like(truth, math.inf)
    brackets = Brackets(low, 20 * low, ceilings, whole=whole, linear=loss == "linear")
    for _ in range(MOST_TRIALS):
        rows = brackets.unfinished.nonzero()[:, 0]
        radii = brackets.trials()[rows]
        shares = radii / truth[rows]
        losses = {
            "linear": shares,
            "steep": shares**8,
            "silent": torch.ones_like(shares),
            "overstated": shares.where(shares <= 1, math.inf),
        }
        brackets.record(rows, radii, shares <= 1, losses[loss])
    assert not brackets.unfinished.any() and (brackets.low <= truth).all()
    assert (PRECISION * brackets.low >= (truth.floor() if whole else truth) - 1e-6).all()


def test_a_search_must_be_true_or_false():
    with pytest.raises(InputError, match="search"):
        mg.certify(*linear_case((4,), 2, 2), mg.Threat("l2", 1), search="maybe")


def test_a_proof_that_a_search_completes_is_not_called_global(monkeypatch):
    """An earlier step closed the nearest class, and the search can close only the other."""
    model = nn.Linear(2, 3)
    model.weight.data = torch.tensor([[0.0, 0], [1, 0], [0, 1]])
    model.bias.data = torch.tensor([0, -1.1, -1.2])

    class Earlier:
        def run(self, schedule):
            schedule.open_classes[:, 1] = False

    def without_class_1(self, query, verify=IntervalBounds.verify):
        verdicts = verify(self, query)
        verdicts.lower[:, 1] = -1
        return verdicts

    monkeypatch.setattr(IntervalBounds, "verify", without_class_1)
    split, threat = as_split((torch.full((1, 2), 0.5), [0])), mg.Threat("linf", 0.502)
    assert not prove(model, split, threat, [Earlier()], effort="quick").certified.any()
    monkeypatch.setattr(Brackets, "trials", lambda self: torch.full_like(self.low, 0.55))
    found = prove(model, split, threat, [Earlier()], effort="quick", search=True)
    assert found.method == ("interval",) and found.global_certified_accuracy == 0
