import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from margrave.attacks.base import Candidates
from margrave.core.errors import InputError
from margrave.objectives.adversarial import GAT, MART, TRADES
from margrave.objectives.distillation import IAD
from margrave.objectives.fit import Fit
from margrave.objectives.linearity import LLR
from margrave.objectives.logit_penalties import LogitPairing, LogitSqueezing
from margrave.objectives.step import Progress, Step
from margrave.threats.threat import Threat

CLEAN = torch.tensor([[2, 0, -1], [0, 1, 0.5]], dtype=torch.float64)
ATTACKED = torch.tensor([[0.5, 1, -1], [0, 0.8, 0.6]], dtype=torch.float64)
LABELS = torch.tensor([0, 1])


def step_of(clean=CLEAN, attacked=ATTACKED, fraction=0.0):
    """A step whose inputs are its logits."""
    progress = Progress(step=round(100 * fraction), steps=100)
    step = Step(nn.Identity(), clean, LABELS, Threat("linf", 2, box=None), progress)
    step.adversary = lambda *_, **__: Candidates(attacked, torch.ones(2))
    step.adversarial_logits = attacked
    return step


def kl(p, q):
    return (p * (p / q).log()).sum(1)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([Fit(on="adversarial")], 0.936941),
        ([Fit(), TRADES()], 2.062576),
        ([Fit(on="adversarial"), MART()], 1.852755),
        ([LogitSqueezing(weight=2)], 5 + 1.25),
        ([LogitPairing(weight=2)], 3.25 + 0.05),
    ],
)
def test_worked_examples(terms, expected):
    step = step_of()
    assert sum(term(step) for term in terms).item() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("term", [TRADES(), MART(), GAT(), LogitPairing()], ids=repr)
def test_nothing_is_detached(term):
    both = CLEAN.clone().requires_grad_(), ATTACKED.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda *logits: term(step_of(*logits)), both)


def test_mart_is_finite_for_a_confident_mistake():
    attacked = (1000 * ATTACKED).float()
    assert MART(beta=0)(step_of(CLEAN.float(), attacked)).item() == pytest.approx(250)


def test_gat_weighs_more_late_in_the_run():
    distance = (CLEAN.softmax(1) - ATTACKED.softmax(1)).square().sum().item() / 2
    term = GAT(weight=10, boost=4)
    assert term(step_of(fraction=0.84)).item() == pytest.approx(10 * distance)
    assert term(step_of(fraction=0.85)).item() == pytest.approx(40 * distance)


def test_pairing_without_an_adversary_pairs_examples():
    step = Step(nn.Identity(), CLEAN, LABELS, Threat("linf", 0.1))
    assert LogitPairing(weight=1)(step).item() == pytest.approx(4 + 1 + 2.25)


def test_iad_trusts_the_teacher_as_far_as_it_is_right():
    teacher = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()
    frozen = copy.deepcopy(teacher).eval()
    p, q = CLEAN.softmax(1), ATTACKED.softmax(1)
    taught = kl(frozen(CLEAN).softmax(1), q)
    trust = frozen(ATTACKED).softmax(1)[[0, 1], LABELS] ** 0.1
    term = IAD(teacher=teacher)
    assert term(step_of()).item() == pytest.approx(taught.mean().item())
    late = term(step_of(fraction=0.3))
    assert late.item() == pytest.approx((taught + (1 - trust) * kl(p, q)).mean().item())
    assert not late.requires_grad
    assert teacher.training
    assert teacher[1].num_batches_tracked == 0


def test_iad_refuses_a_teacher_that_does_not_fit():
    with pytest.raises(InputError, match="teacher has 4 classes"):
        IAD(teacher=nn.Linear(3, 4)).prepare(nn.Linear(3, 3), (3,))
    with pytest.raises(InputError, match=r"mg\.load"):
        IAD(teacher="runs/teacher")


class Bowl(nn.Module):
    """Logits whose cross-entropy for class 0 is 50 + a·x + h·x² to double precision."""

    def __init__(self, slopes, curvatures):
        super().__init__()
        self.slopes = nn.Parameter(torch.tensor(slopes, dtype=torch.float64))
        self.curvatures = nn.Parameter(torch.tensor(curvatures, dtype=torch.float64))

    def forward(self, x):
        return F.pad((50 + x @ self.slopes + x.square() @ self.curvatures)[:, None], (1, 0))


def llr_of(model, inputs, **options):
    labels = torch.zeros(len(inputs), dtype=torch.long)
    step = Step(model, inputs, labels, Threat("linf", 0.1, box=None))
    return LLR(**options)(step)


def test_llr_gap_is_zero_for_an_affine_loss_and_known_for_a_quadratic_one():
    inputs = torch.rand(4, 2, dtype=torch.float64)
    assert llr_of(Bowl([1, -2], [0, 0]), inputs, slope_weight=0) < 1e-12
    bowl = Bowl([1, -2], [3, 1])
    gap = llr_of(bowl, inputs, weight=1, slope_weight=0)
    gap.backward()
    assert gap.item() == pytest.approx(0.04)
    # These hold only if the term differentiates through the input gradient.
    assert bowl.curvatures.grad.tolist() == pytest.approx([0.01, 0.01])
    assert bowl.slopes.grad.abs().max() < 1e-12


def test_llr_penalises_the_slope_along_the_worst_direction():
    value = llr_of(Bowl([2], [3]), torch.ones(4, 1).double(), weight=0, slope_weight=1)
    assert value.item() == pytest.approx(0.1 * (2 + 2 * 3))


def test_llr_holds_batch_statistics_and_dropout_still():
    model = nn.Sequential(nn.BatchNorm1d(1, eps=1e-12), nn.Dropout(), Bowl([2], [3])).double()
    inputs = torch.tensor([[3.0], [7.0]]).double()
    # The batch's deviation is 2, so the radius shrinks to 0.05 on the way to the bowl.
    assert llr_of(model, inputs, weight=1, slope_weight=0).item() == pytest.approx(3 * 0.05**2)
    assert model[0].num_batches_tracked == 0
    assert model[0].training
    assert not model[0]._forward_hooks


@pytest.mark.parametrize(
    ("term", "key"),
    [
        (TRADES, "beta"),
        (MART, "beta"),
        (GAT, "boost"),
        (LLR, "steps"),
        (LogitSqueezing, "weight"),
        (LogitPairing, "weight"),
    ],
)
def test_negative_settings_are_named(term, key):
    with pytest.raises(InputError, match=key):
        term(**{key: -1})
