"""A verifier that is defined here joins the cascade, beside attacks that it does not know."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.certificates.intervals import IntervalStage
from margrave.certificates.prove import prove
from margrave.certificates.schedule import STAGES, Stage
from margrave.data.split import as_split
from margrave.proofs.branching.branching import Branching
from margrave.proofs.verifier import Verdicts

THREAT = mg.Threat("linf", 0.08)


@dataclass
class Corners:
    """Exact for a linear model on a box: each atom is least at a corner."""

    seen: list[int] = field(default_factory=list)
    name = "corners"

    def verify(self, query):
        domain, claim, graph = query.domain, query.property, query.bounds.graph
        count, size = domain.anchor.shape
        self.seen.append(count)
        shares = torch.cartesian_prod(*[torch.tensor([0.0, 1.0]).double()] * size)
        corners = domain.anchor[:, None] + domain.low[:, None].lerp(domain.high[:, None], shares)
        outputs = graph(corners.flatten(0, 1)).unflatten(0, (count, -1))
        atoms = torch.arange(len(claim.clauses))
        rows = claim.dense_rows(torch.arange(count)[:, None], atoms, outputs.shape[2])
        least, where = (rows @ outputs.mT + claim.offsets[:, :, None]).min(2)
        failed = (query.wanted & (least <= 0)).nonzero().tolist()
        return Verdicts(least - 1e-9, {(i, j): corners[i, where[i, j]] for i, j in failed})


@pytest.fixture
def case():
    """Return a linear model, examples, and which of them are robust, from the closed form."""
    torch.manual_seed(0)
    model, inputs = nn.Linear(5, 3).requires_grad_(False), 0.1 + 0.8 * torch.rand(60, 5)
    model.bias -= model(inputs).mean(0)
    top, labels = model(inputs).max(1)
    loss = THREAT.radius * (model.weight[labels, None] - model.weight).abs().sum(2)
    return model, (inputs, labels), (top[:, None] - model(inputs) >= loss).all(1)


@pytest.mark.parametrize("judge", [mg.certify, mg.audit])
def test_a_new_verifier_joins_the_cascade(case, judge, monkeypatch):
    (model, examples, robust), verifier = case, Corners()
    monkeypatch.setitem(STAGES, "default", (Stage(verifier),))
    monkeypatch.setattr(IntervalStage, "run", lambda *_: None)  # It too is exact on this model.
    result = judge(model, examples, THREAT)
    method = getattr(result, "certificate", result).method
    assert torch.equal(result.certified, robust) and set(method) == {"global", "corners", "none"}
    # The attack came first, and left the verifier only the robust examples.
    assert sum(verifier.seen) == method.count("corners")


def test_a_counterexample_spares_later_verifiers(case):
    (model, examples, robust), first, second = case, Corners(), Corners()
    result = prove(model, as_split(examples), THREAT, [Stage(first), Stage(second)])
    assert torch.equal(result.certified, robust)
    assert sum(first.seen) > result.method.count("corners") > 0 and not second.seen


@pytest.fixture
def bent():
    """Only a split proves the margin, 1/8 + relu(x) - relu(x - 1/2), positive on [-1, 1]."""
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 2))
    values = [[1], [1]], [0, -0.5], [[1, -1], [0, 0]], [1 / 8, 0]
    for parameter, given in zip(model.parameters(), values, strict=True):
        parameter.data = torch.tensor(given).float()
    return model, (torch.tensor([[0.45]]), torch.tensor([0]))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_branching_proves_what_the_other_verifiers_leave_open(bent, norm):
    threat = mg.Threat(norm, 1.5, box=(-1, 1))
    assert mg.certify(*bent, threat, effort="complete").method == ("branching",)


def test_an_audit_confirms_the_corner_that_branching_finds(bent, monkeypatch):
    # The margin is flat around the input, so no gradient leads to where it falls below 0.
    model, _ = bent
    model[2].weight.data[0] = torch.tensor([0, -1.0])
    monkeypatch.setitem(STAGES, "default", (Stage(Branching(1e9, 8)),))
    examples, threat = (torch.tensor([[0.25]]), [0]), mg.Threat("linf", 0.25, scale=2.0)
    result = mg.audit(model, examples, threat)
    assert [each.name for each in result.attacks if each.broke] == ["branching"]
