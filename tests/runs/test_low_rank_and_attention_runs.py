import pytest
import torch
from torch import nn

import margrave as mg
from margrave.layers.low_rank.convert import freeze
from margrave.recipes.reading import read_recipe
from margrave.runs.training import train_recipe

pytestmark = pytest.mark.filterwarnings("ignore:Past break-even")

DIGITS = {"data.source": "digits", "train.batch_size": 64, "train.epochs": 2}
ADVERSARIAL = {
    "objective.terms.fit.on": "adversarial",
    "objective.adversary": {"name": "pgd", "steps": 1},
}
CRM = {"threat": {"norm": "l2", "radius": 0.1}, "objective.terms.crm": {"weight": 0.1}}


@pytest.fixture(scope="module")
def examples():
    return mg.load_data("digits").validation.subset(slice(8))


@pytest.mark.parametrize("overrides", [ADVERSARIAL, CRM], ids=["adversarial", "crm"])
def test_condlr_composes_with_other_objectives(overrides, tmp_path):
    run = train_recipe(read_recipe("mnist-condlr", DIGITS | overrides), tmp_path)
    assert run.history[-1]["validation_clean_accuracy"] > 0.6
    assert max(row["largest_condition"] for row in run.history) <= 1.1 + 1e-4


def test_a_stored_low_rank_run_certifies_live_and_frozen(examples, tmp_path):
    train_recipe(read_recipe("mnist-condlr", DIGITS), tmp_path)
    model = mg.load(tmp_path)
    plain, threat = freeze(model), mg.Threat("l2", 0.01)
    assert all(type(each).__module__.startswith(nn.__name__) for each in plain.modules())
    assert torch.allclose(plain(examples.inputs), model(examples.inputs), atol=1e-4)
    live, frozen = (mg.certify(each, examples, threat, effort="quick") for each in (model, plain))
    assert frozen.certified_accuracy > 0
    assert torch.allclose(live.radii, frozen.radii, rtol=0.15)


def test_the_penalty_shrinks_attention_under_adversarial_training_and_mixing(examples, tmp_path):
    mixing = {"data.augment": {"mixup": 0.8, "cutmix": 1.0, "mix_share": 0.3}}
    small = {"model.patch": 4, "model.width": 16, "objective.terms.spectral.weight": 1e4}
    run = train_recipe(
        read_recipe("mnist-specformer", DIGITS | ADVERSARIAL | mixing | small), tmp_path
    )
    assert run.history[1]["loss_spectral"] < 0.9 * run.history[0]["loss_spectral"]
    with pytest.raises(mg.UnboundedError, match="audit"):
        mg.certify(mg.load(tmp_path), examples, mg.Threat("l2", 0.1))
