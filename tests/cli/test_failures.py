"""Whatever the user or the system causes ends in exit code 2 and its cause."""

import errno
import io
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from margrave.cli import recipes
from margrave.cli.main import main
from margrave.core.errors import MargraveWarning
from margrave.core.progress import note
from margrave.recipes.catalogue import bundled_recipes, bundled_sweeps
from margrave.recipes.reading import read_recipe

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes, signals and file names")


@pytest.fixture
def during_a_command(margrave, monkeypatch):
    def run(work, code):
        monkeypatch.setattr(recipes, "bundled_sweeps", lambda: work() or {})
        return margrave("recipes", code=code).error

    return run


def fail_with(error):
    def work():
        raise error

    return work


def on_console(encoding, monkeypatch, *arguments):
    console = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(sys, "argv", ["margrave", *arguments])
    with pytest.raises(SystemExit, match="0"):
        main()
    return console.buffer.getvalue()


def test_a_recipe_printed_on_a_windows_console_reads_back(monkeypatch, tmp_path):
    (tmp_path / "mine.toml").write_bytes(on_console("cp1252", monkeypatch, "recipes", "digits"))
    assert read_recipe(tmp_path / "mine.toml") == read_recipe("digits")
    # ASCII is the same in every console's encoding as in UTF-8.
    assert all(
        path.read_bytes().isascii() for path in (bundled_recipes() | bundled_sweeps()).values()
    )


def test_what_a_console_cannot_show_is_spelt_out(monkeypatch):
    monkeypatch.setattr(recipes, "description", lambda path: "猫 é")
    assert b"\\u732b \xe9" in on_console("cp1252", monkeypatch, "recipes")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "--seed", "1" * 20], "--seed"),
        (["train", "--set", f"model.width={'2' * 20}"], "model.width"),
        (["train", "--set", f"model.dense_width={2**44}"], "memory"),
        (["train", "--set", f"model.dense_width={2**62}"], "memory"),
        (["train", "a" * 300], "too long"),
        (["train", "--out", "a" * 300], "too long"),
        (["train", "--set", f"train.init={'a' * 300}"], "too long"),
        (["certify", "a" * 300], "too long"),
        (["report", "a" * 300], "too long"),
        (["sweep", "digits", "--out", "a" * 300], "too long"),
        (["train", "--out", "a\0b"], "NUL"),
        (["train", "--set", 'train.init="a\\u0000b"'], "NUL"),
        (["train", "--data", "caf\udce9.csv"], "caf\\udce9.csv"),
        (["train", "."], "recipe"),
        (["run", "--require", "1/0"], "fraction"),
    ],
)
def test_an_impossible_argument_is_named(margrave, arguments, cause):
    assert cause in margrave(*arguments, code=2).error
    assert not list(Path().iterdir())


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# café".encode("latin-1"), "not UTF-8"),
        ("version = 1".encode("utf-16"), "not UTF-8"),
        (b"[threat]\nradius = 36/255\n", "fraction in quotes"),
        (b'[data]\nsource = "C:\\Users\\me"\n', "single quotes"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        ("version =\xa01".encode(), "version =\\xa01"),
        (b"", "is empty"),
    ],
    ids=["latin-1", "utf-16", "bare fraction", "backslashes", "deep", "no-break space", "empty"],
)
def test_a_file_that_is_not_toml_is_explained(margrave, command, content, cause):
    Path("mine.toml").write_bytes(content)
    assert cause in margrave(command, "mine.toml", code=2).error


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (fail_with(OSError(errno.ENOSPC, "No space left on device")), "No space left"),
        (fail_with(PermissionError(errno.EACCES, "Permission denied", "a.csv")), "a.csv: Permiss"),
        (fail_with(MemoryError()), "Out of memory"),
        (lambda: torch.empty(2**58), "Out of memory"),
        (lambda: "caf\udce9".encode(), "caf\\udce9 is not valid UTF-8"),
    ],
)
def test_the_systems_refusals_are_named(during_a_command, work, cause):
    assert cause in during_a_command(work, 2)


@pytest.mark.parametrize("fault", [RuntimeError("shapes"), KeyError("key"), ValueError("value")])
def test_a_fault_of_ours_still_crashes(during_a_command, fault):
    with pytest.raises(type(fault)):
        during_a_command(fail_with(fault), 2)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_unwinds_any_command(during_a_command, number, code):
    before = signal.getsignal(signal.SIGTERM)
    stop = fail_with(KeyboardInterrupt()) if code == 130 else lambda: signal.raise_signal(number)
    assert "Stopped" in during_a_command(stop, code)
    assert signal.getsignal(signal.SIGTERM) is before


@posix
@pytest.mark.parametrize("arguments", [["recipes"], ["--help"]])
def test_a_closed_pipe_is_named(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "margrave", *arguments]
    finished = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert finished.returncode == 2
    (line,) = finished.stderr.splitlines()
    assert "pipe" in line


@pytest.mark.filterwarnings("default")
def test_control_characters_stay_text_in_notes_warnings_and_errors(during_a_command):
    name = "a\x1b[2J\r\x9b\u202eb"

    def work():
        note(name)
        warnings.warn(name, MargraveWarning, stacklevel=1)
        raise FileNotFoundError(errno.ENOENT, "Gone", name)

    assert during_a_command(work, 2).count("a\\x1b[2J\\r\\x9b\\u202eb") == 3
