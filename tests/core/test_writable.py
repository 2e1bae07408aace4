"""No output replaces an input, or a file that margrave did not write."""

import os
import zipfile
from pathlib import Path

import pytest

from margrave.core.errors import InputError
from margrave.core.files import write_text
from margrave.core.writable import check_writable

RELEASED = Path(__file__).parents[1] / "promises" / "version-1"
# How the first release began each kind of text file.
OURS = {
    "report": '<!doctype html>\n<html lang="en">\n<head>\n'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; img-src data:\">\n<title>digits · margrave</title>",
    "predictions": '\ufeff"input","class","radius","abstained","norm","units"\n',
}
THEIRS = ["input,class\n1,a\n", "<!doctype html><title>margrave</title>", '{"predictions": [1]}']


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["report", "predictions", "export"])
def test_only_an_earlier_file_of_the_same_kind_is_replaced(kind):
    pytest.importorskip("onnx")
    files = {name: text.encode() for name, text in (OURS | dict(enumerate(THEIRS))).items()}
    files |= {"export": (RELEASED / "table.onnx").read_bytes(), "empty": b""}
    replaced = []
    for name, content in files.items():
        Path("out").write_bytes(content)
        try:
            check_writable(Path("out"), kind)
            replaced.append(name)
        except InputError as error:
            assert "only its own" in str(error)
    assert replaced == [kind, "empty"]


def test_other_peoples_models_are_kept():
    onnx = pytest.importorskip("onnx")
    model = onnx.load(RELEASED / "table.onnx")
    model.ClearField("metadata_props")
    onnx.save(model, "theirs.onnx")
    with zipfile.ZipFile("theirs.pt2", "w") as archive:
        archive.writestr("archive/models/model.json", "{}")
    for name in ("theirs.onnx", "theirs.pt2"):
        with pytest.raises(InputError, match="only its own"):
            check_writable(Path(name), "export")


@pytest.mark.skipif(os.name != "posix", reason="needs links")
@pytest.mark.parametrize(
    "spelling", ["ours.csv", "new/../ours.csv", "soft", "hard", "here/ours.csv"]
)
def test_an_input_is_kept_under_any_spelling(spelling):
    write_text(Path("ours.csv"), OURS["predictions"])
    Path("soft").symlink_to("ours.csv")
    Path("hard").hardlink_to("ours.csv")
    Path("here").symlink_to(".")
    with pytest.raises(InputError, match=r"the input ours\.csv"):
        check_writable(Path(spelling), "predictions", inputs=[None, "a" * 300, "ours.csv"])


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (".", "a folder"),
        ("pipe", "not an ordinary file"),
        ("dangling", "leads nowhere"),
        ("file/page.html", "is a file, not a folder"),
        ("a" * 300, "too long"),
        ("a\0b", "NUL"),
    ],
)
def test_what_cannot_be_a_file_is_named(name, cause):
    os.mkfifo("pipe")
    Path("dangling").symlink_to("gone")
    Path("file").touch()
    with pytest.raises(InputError, match=cause):
        check_writable(Path(name), "report")


def test_the_longest_name_can_be_written():
    write_text(Path("a" * 250), "whole")
    assert Path("a" * 250).read_text() == "whole"
