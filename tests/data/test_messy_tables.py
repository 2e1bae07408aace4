"""Categories, gaps, dates and amounts are read as they were saved, by training rows' rules."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from messy_tables import as_saved, claims

from margrave.core.errors import InputError, MargraveWarning
from margrave.data.dates import days
from margrave.data.loading import load_data, recipe_options
from margrave.data.numbers import value

pytestmark = pytest.mark.filterwarnings("ignore::margrave.core.errors.MargraveWarning")
CLAIMS = claims(150, positives=0.2)
LAST_OF_JANUARY = (date(2024, 1, 31) - date(1970, 1, 1)).days


@pytest.fixture
def load(tmp_path):
    def write_and_load(table, **options):
        text = table if isinstance(table, str | bytes) else table.to_csv(index=False)
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_data(tmp_path / "t.csv", **options)

    return write_and_load


def one_column(cells):
    return pd.DataFrame({"x": cells, "label": [at % 2 for at in range(len(cells))]})


def test_the_features_are_those_that_pandas_gives(load, capsys):
    data = load(as_saved(CLAIMS), label="fraud")
    train = CLAIMS.iloc[data.train.rows.numpy()]
    expected = CLAIMS[["age", "prior_claims", "amount", "premium"]].copy()
    for name in ("filed", "policy_start"):
        expected[name] = (CLAIMS[name] - pd.Timestamp(0)).dt.days
    expected["income"] = CLAIMS["income"].fillna(train["income"].quantile(0.5, "lower"))
    for name in ("income", "channel"):
        expected[f"{name} is missing"] = CLAIMS[name].isna()
    hot = pd.get_dummies(CLAIMS[["region", "channel", "police_report"]], prefix_sep="=")
    expected = expected.join(hot)
    assert sorted(expected) == sorted(data.train.features)
    assert np.array_equal(data.train.stored, expected[[*data.train.features]].astype("float32"))
    said = capsys.readouterr().err
    assert "data.kinds" in said and all(repr(column.name) in said for column in data.columns)


def saved(dates="%Y-%m-%d", **options):
    return as_saved(CLAIMS, dates=dates).to_csv(index=False, **options)


@pytest.mark.parametrize(
    "form",
    [
        lambda: saved("%d.%m.%Y", sep=";", decimal=",", lineterminator="\r\n").encode("cp1252"),
        lambda: saved("%m/%d/%y", sep="\t", na_rep="N/A").encode("utf-16"),
        lambda: "Claims, all\nas of 2024-05-01\n\n" + saved("%d %b %Y").replace("\n", "\n\n"),
        lambda: saved("%B %d, %Y", sep="|", na_rep="?"),
        lambda: saved("%d/%m/%Y 00:00", lineterminator="\r"),
    ],
)
def test_other_spellings_give_the_same_data(load, form):
    theirs, ours = load(form()), load_data(CLAIMS)
    assert theirs.test.features == ours.test.features and ours.source is None
    assert torch.equal(theirs.test.inputs, ours.test.inputs)


@pytest.mark.parametrize(
    ("cell", "fraction"),
    [
        *((each, 0) for each in ("2024-01-31", "2024/1/31", "31.1.24", "31-Jan-24", "20240131")),
        ("Wednesday, January 31st, 2024", 0),
        ("31/01/2024 6:00 PM", 0.75),
        ("2024-01-31T14:00:00+02:00", 0.5),
        ("2024-01-31 12:00 UTC", 0.5),
    ],
)
def test_dates(cell, fraction):
    assert days(cell, True) == LAST_OF_JANUARY + fraction


@pytest.mark.parametrize("cell", ["3", "May", "2024-02-30", "1/31/2024", "2024-01-31 9:00 CST"])
def test_what_is_no_date(cell):
    assert days(cell, True) is None


def test_amounts():
    cells = ["$1,200.50", "-$1,200.50", "$-1200.5", "($1,200.50)", "CHF 1'200.50", "1200.5USD"]
    assert [value(cell, ".") / 1200.5 for cell in cells] == [1, -1, -1, -1, 1, 1]
    assert [value(cell, ".") for cell in ("$", "$5k", "--$5", "$5 €", "(5)")] == [None] * 5


def test_doubtful_spellings_are_asked_about_or_announced(load, capsys):
    table = one_column(["01/02/2024", "03/04/2024"] * 3)
    with pytest.raises(InputError, match=r"row 2, column 'x'.*data\.day_first"):
        load(table)
    first = [load(table, day_first=each, test=1).test.inputs[0, 0] for each in (True, False)]
    assert first == [LAST_OF_JANUARY + 1, LAST_OF_JANUARY - 29]
    assert load(one_column(["1.200 €", "35 €"] * 3), test=1).test.inputs[0, 0] == 1200
    assert "'1.200 €' in 'x' is 1200" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["$5", "$6", "7 €"], "row 4.*among amounts in \\$"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "row 4.*begin with the day"),
        (["2024-01-01", "2024-01-02", "soon"], "row 4.*'soon' is not a date"),
        ([*range(30), "12 kg"], r"row 32.*data\.kinds"),
    ],
)
def test_a_slip_is_named(load, cells, cause):
    with pytest.raises(InputError, match=cause):
        load(one_column(cells))


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (["1", "2", "3+"] * 10, ("1", "2", "3+")),
        (["01067", "80331"] * 10, ("01067", "80331")),
        (["Web", "Web", " WEB ", "post"] * 5, ("post", "Web")),
        ([None] * 120 + ["a", "b"] * 5, ("a", "b")),
    ],
)
def test_categories(load, cells, categories):
    assert load(one_column(cells), test=1).columns[0].categories == categories


def test_a_misspelt_category_is_pointed_out(load):
    with pytest.warns(MargraveWarning, match=r"Misspelt\? 'web\.'$"):
        load(one_column(["web", "post"] * 9 + ["web.", "fax"]))


def test_a_table_of_categories_has_a_header(load):
    data = load("colour,shape,edible\n" + "red,round,no\nblue,flat,yes\n" * 10, test=1)
    assert len(data.test) == 20 and data.test.features[0] == "colour=blue"


def test_kinds_override_and_text_is_left_out(load):
    table = CLAIMS.loc[CLAIMS.index.repeat(3), ["age", "notes", "fraud"]]
    with pytest.warns(MargraveWarning, match=r"'notes' holds 1\d\d categories, past the limit"):
        assert load(table).input_shape == (1,)
    data = load(table, kinds={"Age": "category", "notes": "category"})
    assert [column.kind for column in data.columns] == ["category", "category"]
    with pytest.warns(MargraveWarning, match="'notes' holds free text"):
        load(CLAIMS)
    for option in ({"kinds": {"regoin": "category"}}, {"group": "regoin"}, {"time": "regoin"}):
        with pytest.raises(InputError, match="Did you mean 'region'"):
            load(CLAIMS, **option)


def test_test_rows_have_no_effect_on_the_encoding(load):
    data, changed = load(CLAIMS), CLAIMS.copy()
    rows = data.test.rows.numpy()
    changed.loc[rows, ["income", "region", "age"]] = [9e6, "Mars", np.nan]
    with pytest.warns(MargraveWarning, match="30 of 150 rows have a category or a gap"):
        other = load(changed)
    assert other.columns == data.columns and torch.equal(other.train.inputs, data.train.inputs)
    region = next(column for column in data.columns if column.name == "region")
    assert not other.test.inputs[:, region.indices].any()


def test_the_options_read_another_file_in_the_same_way(load):
    data = load(as_saved(CLAIMS), label="fraud")
    other = load(CLAIMS.iloc[:40, ::-1], **data.options, test=1)
    assert torch.equal(other.test.inputs, data.train.stored[:40])
    assert "columns" not in recipe_options(data)["guessed"]
    data.options["guessed"]["columns"][0]["indices"] = [99]
    with pytest.raises(InputError, match=r"encoding .* is damaged"):
        load(CLAIMS, **data.options)


def column_by_split(data, name):
    return [
        CLAIMS[name].iloc[each.rows.numpy()] for each in (data.train, data.validation, data.test)
    ]


def test_groups_stay_in_one_split(load):
    assert any("data.group='customer_id'" in line for line in load(CLAIMS).warnings)
    data = load(CLAIMS, group="customer_id")
    parts = [set(each) for each in column_by_split(data, "customer_id")]
    assert all(parts) and sum(map(len, parts)) == CLAIMS["customer_id"].nunique()
    assert not data.warnings and data.test.labels.unique().tolist() == [0, 1]
    assert len(load(CLAIMS, group="police_report").test)
    with pytest.raises(InputError, match="in one group"):
        load(CLAIMS.assign(site="Ulm"), group="site")
    with pytest.raises(InputError, match="column 'channel': the group is missing"):
        load(CLAIMS, group="channel")


def test_the_latest_rows_are_tested(load):
    data = load(as_saved(CLAIMS, dates="%d/%m/%Y"), time="filed")
    train, validation, test = column_by_split(data, "filed")
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert abs(len(test) - 30) <= 1 and "filed" not in data.test.features
    assert "filed" in load(CLAIMS, time="filed", keep="filed").test.features
    both = load(CLAIMS, time="filed", group="customer_id")
    train, _, test = column_by_split(both, "customer_id")
    assert not {*train} & {*test} and "later than the first test row" in both.warnings[0]
    with pytest.raises(InputError, match=r"data\.time needs a date or a number"):
        load(CLAIMS, time="region")
