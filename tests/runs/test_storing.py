"""``mg.store``: results from Python join the run that they are about, and no other."""

import json
from pathlib import Path

import pytest
import torch

import margrave as mg
from margrave.core.errors import InputError

THREAT = mg.Threat("l2", 0.1)


@pytest.fixture
def trained(tmp_path):
    data = mg.load_data("digits")
    model = mg.models.bronet(data.input_shape, 10, stem="none", dense_width=32, dense_depth=0)
    return model, data, mg.train(model, data, THREAT, epochs=2, out=tmp_path / "run")


def results(run):
    return json.loads((run.folder / "results.json").read_text())


def test_stored_results_lead_the_run_and_stay_current(trained, tmp_path):
    model, data, run = trained
    certificate = mg.certify(model, tuple(data.test), THREAT, effort="quick")
    assert certificate.certified_accuracy > 0
    page = mg.store(certificate, run)
    assert f"{len(data.test)}" in Path(page).read_text()
    for attacks in ([], [mg.attacks.FGSM()]):
        audit = mg.audit(model, data.test.sample(8), THREAT, effort="quick", attacks=attacks)
        mg.store(audit, run.folder)
    mg.report(run, tmp_path / "page.html")
    stored = results(run)
    assert stored["certified_accuracy"] == certificate.certified_accuracy
    assert (stored["attacked_accuracy"], stored["status"]) == (audit.attacked_accuracy, "current")
    audits = [each for each in stored["judgements"] if each["kind"] == "audit"]
    assert [len(each.get("joined", ())) for each in audits] == [0, 1]


def test_other_examples_must_be_shown_and_do_not_lead(trained, tmp_path):
    model, data, run = trained
    examples = data.train.sample(8)
    certificate = mg.certify(model, examples, THREAT, effort="quick")
    with pytest.raises(InputError, match="examples="):
        mg.store(certificate, run)
    with pytest.raises(InputError, match="not those"):
        mg.store(certificate, run, examples=data.train.sample(9))
    mg.store(certificate, run, examples=examples)
    mg.report(run, tmp_path / "page.html")
    assert results(run)["certified_accuracy"] is None
    (entry,) = results(run)["judgements"]
    assert (entry["own_data"], entry["reason"]) == (False, "the examples were given in Python")
    assert any("trained this model" in line for line in entry["warnings"])


def test_a_result_about_other_weights_is_refused(trained):
    model, data, run = trained
    with torch.no_grad():
        model.head.bias[0] += 1
    with pytest.raises(InputError, match="its weights differ"):
        mg.store(mg.certify(model, data.test.sample(4), THREAT, effort="quick"), run)
    assert not (run.folder / "results.json").exists()
