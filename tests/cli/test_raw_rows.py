"""A run answers the raw rows of its table, and so does its export without margrave."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from messy_tables import as_saved, claims

import margrave as mg
from margrave.cli.output import csv_text, table_lines
from margrave.core.errors import InputError
from margrave.data.encoding import stored_columns
from margrave.runs.subject import open_subject

pytestmark = pytest.mark.filterwarnings("ignore::margrave.core.errors.MargraveWarning")
RAW = as_saved(claims(300, positives=0.4), dates="%d/%m/%Y")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return the folder, the data, the raw test rows with shuffled columns, and their logits."""
    folder = tmp_path_factory.mktemp("claims")
    RAW.to_csv(folder / "claims.csv", index=False)
    data = mg.load_data(folder / "claims.csv", group="customer_id")
    mean, std = data.train.inputs.mean(0).tolist(), data.scale.tolist()
    torch.manual_seed(0)
    model = mg.models.bronet(data.input_shape, 2, dense_width=8, dense_depth=0, mean=mean, std=std)
    threat = mg.Threat("linf", 0.01, box=None, scale=data.scale)
    objective = mg.objectives.Objective([mg.objectives.Fit()])
    mg.train(model, data, threat, objective=objective, epochs=3, out=folder / "run")
    rows = RAW.iloc[data.test.rows.numpy()].sample(frac=1, axis=1, random_state=0)
    logits = model(data.test.inputs).detach()
    assert len(logits.argmax(1).unique()) == 2
    return folder, data, rows, logits


def test_raw_rows_get_the_runs_own_predictions(trained):
    folder, data, rows, logits = trained
    rows.drop(columns="fraud").to_csv(folder / "new.csv", index=False, sep=";")
    for model, inputs in ((folder / "run", folder / "new.csv"), (mg.load(folder / "run"), rows)):
        answers = pd.DataFrame(mg.predict(model, inputs)["predictions"])
        assert answers["label"].tolist() == logits.argmax(1).tolist()
        assert answers["id"].tolist() == rows["claim_id"].tolist()
        assert np.allclose(answers["score"], logits.softmax(1).amax(1), atol=1e-4)
    age = data.scale[data.test.features.index("age")].item()
    reaches = pd.DataFrame(answers["column_radii"].tolist())
    assert (reaches["age"] > 0).all() and np.allclose(reaches["age"], answers["radius"] * age)
    assert reaches["income"].isna().tolist() == rows["income"].isna().tolist()
    assert torch.equal(
        open_subject(str(folder / "run")).data(None, {}).test.inputs, data.test.inputs
    )


def test_the_manuals_encoder_answers_as_the_run_does(trained):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder, data, rows, logits = trained
    path = mg.export(mg.load(folder / "run"), data.input_shape, folder / "claims.onnx")
    page = (Path(__file__).parents[2] / "docs" / "tables.md").read_text("utf-8")
    names = {"np": np, "pd": pd}
    exec(re.search(r"def encode.*?return inputs\n", page, re.DOTALL)[0], names)
    session = onnxruntime.InferenceSession(path)
    record = json.loads(session.get_modelmeta().custom_metadata_map["margrave"])
    inputs = names["encode"](pd.read_csv(io.StringIO(rows.to_csv())), record)
    assert np.array_equal(inputs, data.test.inputs)
    theirs = session.run(None, {session.get_inputs()[0].name: inputs})[0]
    assert theirs.argmax(1).tolist() == logits.argmax(1).tolist()
    assert stored_columns(record) == open_subject(str(path)).columns == data.columns


def test_bad_rows_abstain_and_strange_ones_are_flagged(trained):
    folder, _, rows, logits = trained
    rows = rows.head(6).astype(object).reset_index(drop=True)
    rows.loc[0, "age"], rows.loc[1, "region"], rows.loc[2, "amount"] = "4,5", "Mars", "$9,000,000"
    rows.loc[3, "prior_claims"], rows.loc[4, "claim_id"] = None, "=1+1"
    (folder / "odd.csv").write_text(rows.to_csv(index=False).rstrip() + ",stray\n", "utf-8")
    result = mg.predict(folder / "run", folder / "odd.csv")
    answers = result["predictions"]
    assert [row["abstained"] for row in answers] == [True, False, False, False, False, True]
    assert "column 'age': '4,5'" in answers[0]["reason"] and "'stray'" in answers[5]["reason"]
    assert answers[0]["id"] == rows["claim_id"][0] and answers[0]["class"] is None
    causes = ["region: unseen category 'Mars'", "amount: 9000000 is far", "prior_claims: empty"]
    assert all(row["flags"][0].startswith(c) for row, c in zip(answers[1:4], causes, strict=True))
    assert answers[4]["label"] == logits[4].argmax() and not answers[4]["flags"]
    written = list(csv.DictReader(io.StringIO(csv_text(result))))
    assert written[4]["id"] == "'=1+1" and float(written[4]["radius of amount"]) > 0
    assert "Mars" in table_lines(result)[2] and "2 of the 6 rows" in " ".join(result["warnings"])


def test_inputs_that_cannot_be_answered(trained):
    folder, _, rows, _ = trained
    model = mg.load(folder / "run")
    for inputs, cause in (
        (rows.assign(age="old"), "row 1, column 'age'"),
        (rows.drop(columns="region"), "lacks the columns 'region'"),
        (torch.zeros(3, 2), "shape"),
        ([[1.0]], "must be a DataFrame"),
    ):
        with pytest.raises(InputError, match=cause):
            mg.predict(model, inputs)


def test_a_run_that_starts_from_another_keeps_its_encoding(trained, margrave, tmp_path):
    folder, data, _, _ = trained
    RAW[RAW["region"] != "North"].to_csv(tmp_path / "fewer.csv", index=False)
    settings = ("--set", f"train.init={folder / 'run'}", "--set", "train.epochs=1")
    margrave("train", "--data", "fewer.csv", "--out", "tuned", *settings)
    tuned = open_subject("tuned")
    assert tuned.columns == tuned.tested(mg.load_data("fewer.csv")).test.columns == data.columns


def test_a_columns_radius_keeps_to_the_threats_limits(trained, margrave):
    folder, data, rows, _ = trained
    rows.head(4).to_csv("new.csv", index=False)
    settings = ("--set", 'threat.frozen=["age"]', "--set", "threat.limits.amount=[-1,0]")
    for row in margrave("predict", folder / "run", "new.csv", *settings, "--json").json[
        "predictions"
    ]:
        reaches, premium = row["column_radii"], data.scale[data.test.features.index("premium")]
        assert (reaches["age"], reaches["amount"]) == (0, 1)
        assert reaches["premium"] == pytest.approx(row["radius"] * premium.item())
    assert (
        "frozen: age" in margrave("predict", folder / "run", "new.csv", *settings, "--csv").output
    )


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("time=filed", "data.time has no effect"),
        ("drop=age", "needs 'age'"),
        ("kinds.age=category", "data.kinds cannot change"),
    ],
)
def test_a_trained_model_keeps_its_columns_and_splits(trained, margrave, setting, cause):
    assert (
        cause in margrave("certify", trained[0] / "run", "--set", f"data.{setting}", code=2).error
    )
