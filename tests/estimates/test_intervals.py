"""Training's intervals hold sampled outputs, and in evaluation mode are the verifier's."""

import pytest
import torch
from random_networks import Function, draw_weights, random_network
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave.certificates.radii import Prover
from margrave.core.errors import InputError
from margrave.estimates import rules
from margrave.estimates.interval_rules import RULES, Box
from margrave.estimates.intervals import IntervalNetwork, box_around
from margrave.layers.low_rank.convert import to_low_rank
from margrave.proofs.crown.intermediate_bounds import IntermediateBounds
from margrave.proofs.domain import Domain
from margrave.proofs.interval import IntervalBounds
from margrave.proofs.property import Property
from margrave.proofs.verifier import Query

SHAPE = (2, 6, 6)


def small_net():
    return mg.models.ibp_net(SHAPE, 3, convolutions=[[4, 4, 2]], widths=[12], std=[0.5, 0.2])


def low_rank():
    model = mg.models.convnet(SHAPE, 3, convolutions=[[8, 3, 2]], widths=[24])
    to_low_rank(model, compression=0.5)
    return nn.Sequential(model, nn.ReLU(), nn.Linear(3, 3))


def residual():
    block = Function(lambda x, inner: x - inner(x).tanh(), nn.Conv2d(2, 2, 3, padding=1))
    pooled = (nn.MaxPool2d(2), nn.LeakyReLU(-0.5), nn.AvgPool2d(2, 1), mg.layers.MaxMin())
    return nn.Sequential(block, *pooled, nn.Flatten(), nn.Dropout(), nn.Linear(8, 3))


def test_every_family_with_a_lipschitz_estimate_has_intervals():
    assert RULES.keys() == rules.RULES.keys()


@pytest.mark.parametrize("build", [small_net, low_rank, residual])
@torch.no_grad()
def test_in_evaluation_mode_they_agree_with_the_verifier(build):
    model, inputs = build().double(), torch.rand(5, *SHAPE, dtype=torch.float64)
    model(inputs), model.eval()  # The running statistics are no longer 0 and 1.
    threat, labels = mg.Threat("linf", 0.05, scale=[[[1.0]], [[3.0]]]), torch.randint(3, (5,))
    ours = IntervalNetwork(model, SHAPE)(box_around(inputs, threat), labels).margins
    bounds = IntermediateBounds(Prover(model, SHAPE, threat, "quick").analysis)
    claim, rivals = (
        Property.robustness(labels, 3, 0 * ours[:, 0]),
        labels[:, None] != torch.arange(3),
    )
    query = Query(bounds, Domain.around(inputs, threat), claim, rivals)
    proved = IntervalBounds().verify(query).lower
    # The verifier folds the label in only where it must.
    assert (proved[rivals] <= ours[rivals] + 1e-8).all() and not ours[~rivals].any()
    still_open = rivals & (proved <= 0)
    assert still_open.any()
    torch.testing.assert_close(ours[still_open], proved[still_open], rtol=1e-6, atol=1e-8)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_they_hold_sampled_margins_on_random_networks():
    carried, threat = 0, mg.Threat("linf", 0.02)
    for seed in range(60):
        model, shape = random_network(seed, classes=3)
        draw_weights(model, "normal", seed)
        try:
            network = IntervalNetwork(model, shape)
        except InputError:
            continue
        inputs, label = torch.rand(1, *shape, dtype=torch.float64), torch.tensor([0])
        box = box_around(inputs, threat)
        points = box.centre + box.radius * torch.randn(40, *shape).sign()
        logits, margins = model(points.clone()), network(box, label).margins
        torch.testing.assert_close(network.logits(points, {}), logits, msg=str(seed))
        assert (logits[:, :1] - logits >= margins - 1e-5).all(), seed
        gradients = torch.autograd.grad(margins.sum(), list(model.parameters()), allow_unused=True)
        assert all(each is None or each.isfinite().all() for each in gradients), seed
        carried += 1
    assert carried >= 45


def test_batch_norm_uses_the_clean_batch_and_learns_from_it_once():
    model, inputs = small_net().double(), torch.rand(9, *SHAPE, dtype=torch.float64)
    network, labels = IntervalNetwork(model, SHAPE), torch.randint(3, (9,))
    logits, statistics = network.measured_pass(inputs)
    margins = network(box_around(inputs, mg.Threat("linf", 0)), labels, statistics).margins
    # With no radius, the loss and its gradient through the statistics are the model's own.
    ours, theirs = (
        torch.autograd.grad(F.cross_entropy(each, labels), model.parameters(), retain_graph=True)
        for each in (-margins, logits)
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(network.logits(inputs[:2], statistics), logits[:2])
    assert model[2].num_batches_tracked == 1
    model[2].eval()
    assert len(statistics) == 2 and len(network.measured_pass(inputs)[1]) == 1


def test_orthogonal_layers_enter_by_their_lipschitz_constant():
    model = mg.models.bronet(SHAPE, 3, width=4, dense_width=8).eval()
    inputs, label = torch.rand(1, *SHAPE), torch.tensor([0])
    box = box_around(inputs, mg.Threat("linf", 0.01))
    logits = model(box.centre + box.radius * torch.randn(20, *SHAPE).sign())
    margins = IntervalNetwork(model, SHAPE)(box, label).margins
    assert margins.isfinite().all() and (logits[:, :1] - logits >= margins).all()


def test_what_has_no_rule_is_refused_by_name():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    with pytest.raises(InputError, match=r"(?s)Cannot carry intervals.*layer_norm"):
        IntervalNetwork(model, (4,))


def test_gradients_match_finite_differences():
    model, labels = small_net().double().eval(), torch.tensor([0, 2])
    network = IntervalNetwork(model, SHAPE)
    box = torch.rand(2, 2, *SHAPE, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda box: network(Box(box[0], box[1] / 20), labels).margins, box, fast_mode=True
    )
