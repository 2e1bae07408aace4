"""Settings are checked against their annotations, alike from Python and from a recipe."""

import inspect
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pytest
import torch
from pydantic import PositiveFloat, PositiveInt, TypeAdapter

import margrave as mg
from margrave.core import settings
from margrave.core.errors import InputError, MargraveWarning
from margrave.core.settings import Share, checked, checked_options, checked_value, naming_damage


@checked
@dataclass(kw_only=True)
class Part:
    steps: PositiveInt = 1
    share: Share = 0.5
    bound: Literal["naive", "liplt"] | PositiveFloat = "naive"
    widths: list[int] | None = None


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("steps", 0, "it must be above 0."),
        ("steps", 1.5, "give a whole number."),
        ("share", -0.5, "it must be 0 or more."),
        ("share", 2, "it must be at most 1."),
        ("share", "half", "give a finite number, or a fraction such as 36/255."),
        ("bound", "LipLT", "choose 'naive' or 'liplt'. Did you mean 'liplt'?"),
        ("bound", -1, "it must be above 0."),
    ],
)
def test_a_call_and_a_table_are_refused_in_the_same_words(key, value, remedy):
    for attempt in (
        lambda: Part(**{key: value}),
        lambda: replace(Part(), **{key: value}),
        lambda: checked_options(Part, {key: value}, "Part"),
    ):
        with pytest.raises(InputError) as refusal:
            attempt()
        assert str(refusal.value) == f"Bad value {value!r} for {key} of Part: {remedy}"


@pytest.mark.parametrize("options", [{"steps": True}, {"share": np.nan}, {"bound": np.inf}])
def test_what_only_resembles_a_number_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Part(**options)


def test_numpy_numbers_tuples_and_fractions_become_plain_values():
    part = Part(steps=np.int64(3), share=np.float32(0.25), bound="1/2", widths=(np.int32(4), 5))
    assert part == Part(steps=3, share=0.25, bound=0.5, widths=[4, 5])
    assert (type(part.steps), type(part.share)) == (int, float)


def test_a_tensor_is_checked_and_kept():
    share = torch.tensor(0.25, requires_grad=True)
    assert Part(share=share).share is share
    with pytest.raises(InputError, match="at most 1"):
        Part(share=torch.tensor([0.5, 2.0]))


def test_a_checked_function_keeps_its_signature_and_its_other_arguments():
    @checked
    def scaled(values: list[int], *, share: Share = 1.0, note=None):
        return values, share, note

    assert list(inspect.signature(scaled).parameters) == ["values", "share", "note"]
    assert scaled("as given", share=0.5, note=3) == ("as given", 0.5, 3)
    with pytest.raises(TypeError, match="shear"):
        scaled([], shear=1)


def test_one_value_is_checked_under_its_name():
    assert checked_value("norm", "l2", Literal["l2", "linf"]) == "l2"
    with pytest.raises(InputError, match="True for seed: give a whole number"):
        checked_value("seed", True, int)
    with pytest.raises(InputError, match="'l3' for norm: choose 'l2' or 'linf'"):
        checked_value("norm", "l3", Literal["l2", "linf"])


def test_no_setting_is_checked_inside_a_training_step(monkeypatch):
    model, threat = torch.nn.Linear(4, 3), mg.Threat("linf", 0.1)
    inputs, labels = torch.rand(8, 4), torch.randint(3, (8,))
    terms = [mg.objectives.Fit(), mg.objectives.TRADES(), mg.objectives.LLR(steps=1)]
    attacks = (
        *(mg.attacks.PGD(steps=2, stop_after=[(0, 0), (0.5, 1)]), mg.attacks.FGSM()),
        *(mg.attacks.Guided(), mg.attacks.APGD(steps=2)),
    )
    objectives = [mg.objectives.Objective(terms, attack) for attack in attacks]
    monkeypatch.setattr(settings, "_check", lambda name, *_: pytest.fail(f"{name} was checked"))
    for objective in objectives:
        assert objective(model, inputs, labels, threat.at(0.05)).isfinite()


def test_a_warning_points_to_the_users_call():
    with pytest.warns(MargraveWarning, match="no defence") as caught:
        mg.objectives.Objective([mg.objectives.TRADES()])
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: {}["runs"], "it lacks 'runs'"),
        (lambda: Part(steps=0), "Bad value 0 for steps of Part: it must be above 0"),
        (lambda: TypeAdapter(dict[str, int]).validate_python({"seed": []}), "seed: .*integer"),
    ],
)
def test_damage_to_a_stored_record_names_its_file(read, cause):
    with (
        pytest.raises(InputError, match=rf"^a\.json is damaged: {cause}\.$"),
        naming_damage("a.json"),
    ):
        read()
