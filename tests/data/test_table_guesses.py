"""Every guess about a table is announced, can be overridden, and carries over to new rows."""

import numpy as np
import pytest
import torch

from margrave.core.errors import InputError, MargraveWarning
from margrave.data import sheets
from margrave.data.options import reading_options
from margrave.data.sources import read
from margrave.data.unlabelled import read_unlabelled


@pytest.fixture
def table(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, reading_options(options))

    return write_and_read


@pytest.fixture
def new_rows(tmp_path):
    def write_and_read(content, count, features=None, **options):
        (tmp_path / "new.csv").write_text(content, "utf-8")
        how = reading_options(options)
        new = read_unlabelled([tmp_path / "new.csv"], (count,), features=features, how=how)
        return new.inputs.tolist()

    return write_and_read


def values(found):
    return found.splits["train"].inputs.tolist()


def labelled(*labels):
    return "x,label\n" + "".join(f"{at}.5,{label}\n" for at, label in enumerate(labels * 2))


@pytest.mark.parametrize("label", ["≤50K", "kötü", "да", "猫", "€", "Ã", "é", "✅"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_labels_keep_their_letters(table, label, encoding):
    assert set(table(labelled("a", label).encode(encoding)).classes) == {"a", label}


def test_a_windows_code_page_is_read_and_named(table, capsys):
    assert table(labelled("kötü", "€5").encode("cp1252")).classes == ("kötü", "€5")
    assert "windows-1252" in capsys.readouterr().err


def test_guesses_are_announced_once_with_their_options(table, capsys):
    text = "Ship 7\n\nsurvived;age;fare;siblings\n1;30;7,5;0\n0;41;8,25;1\n"
    found = table(text)
    said = capsys.readouterr().err
    for option in ('separator=";"', "header=3", 'label="siblings"', 'decimal=","'):
        assert f"data.{option}" in said
    assert values(found) == [[1, 30, 7.5], [0, 41, 8.25]]
    assert values(table(text, guessed=found.guesses)) == values(found)
    given = table(text, separator=";", header=3, label="survived", decimal=",")
    assert values(given) == [[30, 7.5, 0], [41, 8.25, 1]]
    assert not capsys.readouterr().err and not given.ignored


def test_options_override_guesses(table):
    assert values(table("a:b:label\n1:2:x\n3:4:y\n", separator=":")) == [[1, 2], [3, 4]]
    numbers = "7,3,1\n5,6,0\n8,2,1\n"
    assert len(values(table(numbers))) == 3
    assert table(numbers, header=True).splits["train"].features == ("7", "3")
    assert len(values(table("0,1,2,3\n5,6,7,3\n", header=False))) == 2
    assert values(table("id,a,label\n7,1,x\n9,2,y\n", keep="ID")) == [[7, 1], [9, 2]]
    assert table(numbers, layout="image", sheet="x").ignored == ("layout", "sheet")
    with pytest.raises(InputError, match=r"data\.header is 9"):
        table(numbers, header=9)


def test_a_sheet_can_be_chosen(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for title, count in (("small", 2), ("large", 4)):
        sheet = book.create_sheet(title)
        for row in [("a", "sick", "label"), *[(0.5, True, "x"), (2, False, "y")] * count]:
            sheet.append(row)
    book.save(path := tmp_path / "book.xlsx")
    with pytest.warns(MargraveWarning, match=r"only 'large', and not 'small'.*data\.sheet"):
        assert len(values(read(path, reading_options({})))) == 8
    assert values(read(path, reading_options({"sheet": "small"}))) == [[0.5, 1], [2, 0]] * 2


@pytest.mark.parametrize("count", [6, 40])
@pytest.mark.parametrize("classes", [("oak", "elm"), ("0", "1")])
@pytest.mark.parametrize(
    "names", ["400,410,420,430", "2024,2023,2021,2019", "0.1,0.2,0.5,1.0", "10%,25%,50%,90%"]
)
def test_numbers_above_a_label_column_are_a_header(table, names, classes, count):
    rows = np.random.default_rng(0).random((count, 4)).round(2)
    body = "".join(f"{','.join(map(str, row))},{classes[at % 2]}\n" for at, row in enumerate(rows))
    found = table(f"{names},type\n{body}")
    assert found.splits["train"].features == tuple(names.split(","))
    assert found.classes == tuple(sorted(classes)) and len(values(found)) == count
    assert len(values(table(body))) == count


def test_a_class_called_target_is_no_header(table):
    assert len(values(table("1.5,2,target\n3.5,1,target\n2.5,7,other\n1.5,9,other\n"))) == 4


def test_truth_values_and_percentages_are_numbers(table):
    found = table("sick,share,label\nTrue,12%,True\nFALSE,0.5 %,False\ntrue,-150%,True\n")
    assert torch.equal(
        found.splits["train"].inputs, torch.tensor([[1, 0.12], [0, 0.005], [1, -1.5]])
    )
    assert found.classes == ("False", "True")
    assert values(table("a;label\n12,5%;5%\n50%;10%\n")) == [[0.125], [0.5]]
    with pytest.raises(InputError, match="row 3, column 'a': 40 stands among percentages"):
        table("a,label\n12%,x\n40,y\n")


def test_na_is_a_class_among_names_and_a_gap_among_numbers(table):
    with pytest.warns(MargraveWarning, match="'NA' is read as a class, in row 3"):
        assert table(labelled("EU", "NA")).classes == ("EU", "NA")
    with pytest.raises(InputError, match=r"row 4, .*the label is missing"):
        table(labelled("0", "1", "NA"))


def test_merged_spellings_are_named_and_can_be_kept_apart(table):
    text = labelled("A", "a", "A", "b")
    with pytest.warns(MargraveWarning, match=r"'A', 'a'.*data\.exact_labels"):
        found = table(text)
    assert found.classes == ("A", "b") and len(found.warnings) == 1
    exact = table(text, exact_labels=True)
    assert exact.classes == ("A", "a", "b")
    assert exact.splits["train"].labels[:4].tolist() == [0, 1, 0, 2]


def test_numbers_that_become_one_label_are_named(table):
    with pytest.warns(MargraveWarning, match="'1.000', '1' are both read as class 1"):
        assert table(labelled("1.000", "1", "2", "2")).classes == ("1", "2")


def test_a_column_that_float32_blurs_is_named(table):
    rows = "".join(f"{1_700_000_000 + at}.5,{at}.1,0.1,{'xy'[at % 2]}\n" for at in range(8))
    with pytest.warns(MargraveWarning, match="values of 'time' differ only in digits"):
        assert len(table(f"time,size,fixed,label\n{rows}").warnings) == 1


def test_a_first_row_of_gaps_is_no_row_of_units(table):
    with pytest.raises(InputError, match="row 2, column 'a': the value is missing"):
        table("a,b,label\n?,?,x\n1,2,y\n3,4,x\n5,6,y\n")


def test_lines_are_read_up_to_the_stated_limit(table, monkeypatch):
    names = ",".join(f"gene{at}" for at in range(15_000))
    text = f"{names},label\n" + "".join(f"{f'{at}.12345678,' * 15_000}{at}\n" for at in (0, 1))
    assert table(text).splits["train"].inputs[:, -1].tolist() == pytest.approx(
        [0.1234568, 1.1234568]
    )
    monkeypatch.setattr(sheets, "LONGEST_LINE", 100_000)
    with pytest.raises(InputError, match="limit of 100,000 characters"):
        table(text)


def test_control_characters_in_names_stay_text(table):
    rows = "".join(f"{at},,{at},{'xy'[at % 2]}\n" for at in range(20))
    with pytest.warns(MargraveWarning) as said:
        table(f"\x1b[2J id,\x1b[1m,\x1b[31m,label\n{rows}")
    assert len(said) == 3
    assert all("\\x1b" in str(each.message) and str(each.message).isprintable() for each in said)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a,label,note\n1,x,"open\n2,y,b\n3,x,c\n', "row 2: a quote is left open"),
        ("a,b,label\ncm,kg,\n1,2,x\n3,4,y\n5,6,x\n", "row 2 holds no numbers"),
        ("a,b,kind\n", "no rows below"),
        ("a,label\n1,x\n(0.7),y\n", "minus sign"),
    ],
)
def test_refusals_name_the_true_cause(table, text, cause):
    with pytest.raises(InputError, match=cause):
        table(text, drop=["note"] if "note" in text else [])


def test_a_table_copied_with_its_code_fence(table):
    assert values(table("```csv\na,label\n1,x\n2,y\n```\n")) == [[1], [2]]


def test_a_column_that_could_group_thousands_is_pointed_out(table):
    with pytest.warns(MargraveWarning, match=r"'pay' too, so 1\.200 is 1\.2"):
        table("rate;pay;label\n0.5;1.200;x\n0.25;13.400;y\n")


def test_no_table_of_a_folder_is_left_out_in_silence(tmp_path):
    for name in ("train", "test_set", "extra"):
        (tmp_path / f"{name}.csv").write_text(labelled("a", "b"))
    with pytest.warns(MargraveWarning, match=r"'extra\.csv'"):
        assert set(read(tmp_path, reading_options({})).splits) == {"train", "test"}
    (tmp_path / "test.csv").write_text(labelled("a", "b"))
    with pytest.raises(InputError, match="two tables for the same split"):
        read(tmp_path, reading_options({}))


def test_the_training_data_settle_what_new_rows_leave_open(table, new_rows):
    guessed = table("a;b;label\n2.300;0,5;x\n1.100;7;y\n").guesses
    for text in ("a;b\n2.300;1\n", "a,b\n2.300,1\n"):
        assert new_rows(text, 2, ["a", "b"], guessed=guessed) == [[2300, 1]]
    assert new_rows("a\n2,5\n3,25\n", 1, ["a"], guessed=guessed) == [[2.5], [3.25]]
    # A guess yields to evidence, and an option does not.
    assert new_rows("a,b\n2.300,0.5\n", 2, ["a", "b"], guessed=guessed) == [[2.3, 0.5]]
    with pytest.raises(InputError, match=r"'0\.5' does not fit.*data\.decimal"):
        new_rows("a,b\n2.300,0.5\n", 2, ["a", "b"], decimal=",")


def test_new_rows_under_a_header_of_numbers(new_rows):
    assert new_rows("410,400\n1,2\n", 2, ["400", "410"]) == [[2, 1]]


def test_new_rows_without_a_header_may_keep_their_label(table, new_rows):
    text = "1.5,2.5,x\n3.5,4.5,y\n"
    guessed = table(text).guesses
    assert new_rows(text, 2, guessed=guessed) == [[1.5, 2.5], [3.5, 4.5]]
    assert new_rows("1.5,2.5\n", 2, guessed=guessed) == [[1.5, 2.5]]


def test_new_rows_are_not_rounded(new_rows):
    assert new_rows("a,b\n16777217,0.1\n", 2, ["a", "b"]) == [[16777217, 0.1]]
