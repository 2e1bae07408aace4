import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from data_files import csv_text, table_rows
from hypothesis import given, settings
from hypothesis import strategies as st

from margrave.core.errors import InputError, MargraveWarning
from margrave.data.loading import load_data, read_files
from margrave.data.numbers import number, numbers
from margrave.data.unlabelled import read_unlabelled

ROWS = table_rows()
CLEAN = csv_text(ROWS)
GERMAN = csv_text(ROWS, ";").replace(".", ",")
VALUES = torch.tensor([[float(cell) for cell in row[:3]] for row in ROWS[1:]])


def loaded(folder, content, **options):
    path = folder / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_data(path, **options)


def changed(row, column, cell, rows=ROWS):
    copy = [list(each) for each in rows]
    copy[row][column] = cell
    return csv_text(copy)


def with_column(name, cells):
    return csv_text([[str(cell), *row] for cell, row in zip([name, *cells], ROWS, strict=True)])


def assert_clean(data):
    assert torch.equal(data.test.inputs, VALUES)
    assert data.test.labels.tolist() == [0, 1] * 15
    assert data.classes == ("Bénin", "Malin") and data.test.features == ("größe", "area", "tilt")


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "semicolons and decimal points": csv_text(ROWS, ";"),
    "tabs": csv_text(ROWS, "\t"),
    "spaces": csv_text(ROWS, "   "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "excel's unicode text": csv_text(ROWS, "\t").encode("utf-16"),
    "title": "Study, part 2\n\nYear,2024,,\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n", 3),
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "letter case": CLEAN.replace("Bénin", " BÉNIN ", 2).replace("Malin", "malin", 3),
    "quoted decimal commas": csv_text([[f'"{c}"'.replace(".", ",") for c in row] for row in ROWS]),
    "thousands": csv_text([ROWS[0], *([a, f'"{float(b):,}"', *c] for a, b, *c in ROWS[1:])]),
    "label first": csv_text([[row[3], *row[:3]] for row in ROWS]).replace("kind", "Class"),
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_people_save_them(tmp_path, form):
    assert_clean(loaded(tmp_path, SAVED[form], test=1))


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_typed_tables(tmp_path, suffix):
    pytest.importorskip({"xlsx": "openpyxl", "parquet": "pyarrow"}[suffix])
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0]).astype(dict.fromkeys(ROWS[0][:3], float))
    path = tmp_path / f"table.{suffix}"

    def save():
        if suffix == "xlsx":
            frame.to_excel(path, index=False, startrow=2, startcol=1)
        else:
            frame.to_parquet(path)

    save()
    assert_clean(load_data(path, test=1))
    frame.loc[4, "area"] = np.nan
    save()
    assert load_data(path, test=1).test.inputs[:, 2].nonzero().tolist() == [[4]]


def test_parquet_categories_are_not_numbers(tmp_path):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"ward": pd.Categorical([1, 2] * 5), "x": 0.5, "label": [0, 1] * 5})
    frame.to_parquet(tmp_path / "table.parquet")
    assert load_data(tmp_path / "table.parquet", test=1).test.features == ("ward=1", "ward=2", "x")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (changed(5, 1, "inf"), "row 6, column 'area': 'inf' is not a finite"),
        (changed(5, 1, "1e40"), "row 6, column 'area': '1e40' is not a finite"),
        (changed(5, 1, "1_000"), "row 6, column 'area'"),
        (changed(5, 1, "00123"), "row 6, column 'area': .* leading zero"),
        (changed(5, 2, '"1,5"'), "row 6, column 'tilt': .* decimal mark"),
        (changed(7, 3, ""), "row 8, column 'kind': the label is missing"),
        (changed(7, 3, "Malin,9"), "row 8: '9' stands in column 5"),
        (changed(0, 1, "Tilt"), "2 columns named 'tilt'"),
        (changed(0, 1, ""), "column 2, which has no name"),
        (CLEAN.replace(".", ","), "which has no name"),
        (CLEAN.replace("area", "target").replace("kind", "label"), "data.label"),
        (csv_text([row[::-1] for row in ROWS]), "column 'größe': the label .* data.label"),
        ("a;b\n1.234;x\n2.500;y\n", "row 2, column 'a': '1.234' may be 1.234 or 1234"),
        ("\n\n", "empty"),
        ("a,b,label\n", "no rows"),
        ("<html>Not found</html>", "table.csv"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (changed(5, 1, "NaN"), "row 6, column 'area': the value is missing"),
        (with_column("city", ["Ulm", "Rom"] * 15), r"'city' \('Ulm'\).*data.drop"),
    ],
)
def test_a_model_without_an_encoding_takes_only_numbers(tmp_path, content, cause):
    (tmp_path / "table.csv").write_text(content, "utf-8")
    with pytest.raises(InputError, match=cause):
        read_files(tmp_path / "table.csv", {})


@pytest.mark.parametrize(("mark", "values"), [(".", [1.25, 2.5]), (",", [1250, 2500])])
def test_the_user_settles_the_decimal_mark(tmp_path, mark, values):
    data = loaded(tmp_path, "a;b\n1.250;x\n2.500;y\n", decimal=mark, test=1)
    assert data.test.inputs.flatten().tolist() == values


@pytest.mark.parametrize("name", ["id", "Patient ID", "userId", "", "Unnamed: 0"])
def test_identifiers_are_left_out_with_a_warning(tmp_path, name):
    with pytest.warns(MargraveWarning, match="identifiers"):
        assert_clean(loaded(tmp_path, with_column(name, range(30)), test=1))


def test_a_column_that_may_be_an_identifier_is_pointed_out(tmp_path):
    with pytest.warns(MargraveWarning, match="data.drop"):
        assert loaded(tmp_path, with_column("mrn", range(900, 930))).input_shape == (4,)
    with warnings.catch_warnings(action="error"):
        assert_clean(loaded(tmp_path, with_column("mrn", range(30)), drop="MRN", test=1))


def test_an_empty_last_column_is_not_the_label(tmp_path):
    with pytest.warns(MargraveWarning, match="empty: notes"):
        assert_clean(loaded(tmp_path, CLEAN.replace("kind", "kind,notes"), test=1))


def test_a_label_that_occurs_once_is_pointed_out(tmp_path):
    with pytest.warns(MargraveWarning, match="Malni"):
        loaded(tmp_path, changed(8, 3, "Malni"))


def test_named_label_and_whole_numbers_in_order(tmp_path):
    text = with_column("grade", ["10", "2.0", "-1"] * 10)
    data = loaded(tmp_path, text, label="Grade", drop=["kind"], test=1)
    assert data.classes == ("-1", "2", "10") and data.test.labels[:3].tolist() == [2, 1, 0]
    with pytest.raises(InputError, match="Did you mean 'grade'"):
        loaded(tmp_path, text, label="grde")


def test_a_table_without_a_header_loses_no_row(tmp_path):
    data = loaded(tmp_path, csv_text(ROWS[1:]), test=1)
    assert torch.equal(data.test.inputs, VALUES) and data.test.features is None
    gaps = loaded(tmp_path, changed(0, 1, "?", ROWS[1:]), test=1).test.inputs[:, 2]
    assert gaps.tolist() == [1] + [0] * 29


def test_sodium_is_a_column_name_and_padded_labels_are_whole(tmp_path):
    data = loaded(tmp_path, "Na,Mg,type\n1.5,2,1.000\n3,4,2.000\n", test=1)
    assert data.test.features == ("Na", "Mg") and data.classes == ("1", "2")


def test_numbers_as_column_names(tmp_path):
    body = csv_text(ROWS[1:])
    assert loaded(tmp_path, "400,402,404,label\n" + body).test.features == ("400", "402", "404")
    assert len(loaded(tmp_path, "0,1,2,3\n" + body, test=1).test) == 30
    data = loaded(tmp_path, "400,402,404,kind\n" + body, test=1)
    assert data.test.features == ("400", "402", "404") and data.classes == ("Bénin", "Malin")
    with pytest.raises(InputError, match=r"If it is a header, set data\.header=true"):
        loaded(tmp_path, "5,2000,0,kind\n" + body)


def test_scale_is_the_deviation_of_the_training_rows(tmp_path):
    with pytest.warns(MargraveWarning, match=r"never vary .*'fixed'"):
        data = loaded(tmp_path, with_column("fixed", [0.1] * 30))
    assert data.box is None and data.scale[0] == 1
    assert torch.allclose(data.scale[1:], data.train.inputs[:, 1:].std(0))
    assert loaded(tmp_path, CLEAN, units="raw").scale is None


def test_each_seed_draws_another_stratified_fifth(tmp_path):
    tests = [loaded(tmp_path, CLEAN, seed=seed).test for seed in (0, 1)]
    assert [test.labels.bincount().tolist() for test in tests] == [[3, 3], [3, 3]]
    assert set(tests[0].rows.tolist()) != set(tests[1].rows.tolist())


def test_train_and_test_tables_match_columns_by_name(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN, "utf-8")
    (tmp_path / "test.csv").write_text(csv_text([row[::-1] for row in ROWS]), "utf-8")
    assert_clean(load_data(tmp_path))


def test_new_rows_match_columns_by_name(tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("note;TILT;area;größe\n\nhello;0,5;7;1\n", "utf-8")
    new = read_unlabelled([path], (3,), features=ROWS[0][:3])
    assert new.inputs.tolist() == [[1, 7, 0.5]] and new.names == [f"{path}:3"]
    with pytest.raises(InputError, match="lacks the columns 'weight'"):
        read_unlabelled([path], (2,), features=["area", "weight"])
    path.write_text("1,7,0.5\n")
    assert read_unlabelled([path], (3,), features=ROWS[0][:3]).inputs.tolist() == [[1, 7, 0.5]]
    with pytest.raises(InputError, match="3 columns of features, but the model takes 4"):
        read_unlabelled([path], (4,))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text("0123456789.,eE+-; ", max_size=6), min_size=1, max_size=3))
def test_the_fast_path_agrees_with_the_careful_one(cells):
    for mark in ".,":
        assert numbers(cells, mark) == [number(cell, mark) for cell in cells]
