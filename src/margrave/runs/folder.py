"""A run folder: its files, its lock, and the rule that nothing in it is overwritten unasked."""

import platform
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from json import loads
from pathlib import Path
from typing import Any

import tomli_w
import torch
from filelock import FileLock, Timeout

from margrave import __version__
from margrave.core import collectives
from margrave.core.errors import InputError
from margrave.core.files import read_json, to_json, write_json, write_text
from margrave.recipes.reading import flattened, read_toml
from margrave.training.checkpoints import Checkpoints

VERSION = 1

_OUR_FILES = (
    *("model.safetensors", "checkpoint.pt", "checkpoint-previous.pt", "metrics.jsonl"),
    *("results.json", "analyses.json", "report.html", "environment.json", "recipe.toml"),
)
_OUR_FOLDERS = ("judgements", "tensorboard")
# These change nothing that is trained, so a resumed run may differ in them.
_FREE_KEYS = ("certify.", "audit.", "train.checkpoint_seconds", "train.tensorboard")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path)

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def facts(self) -> dict[str, Any]:
        """Return what the run remembers: its model's blueprint, its data and its threat."""
        if not self.exists():
            reason = "it has no run.json" if self.path.exists() else "it does not exist"
            raise InputError(f"{self.path} is not a run folder: {reason}.")
        facts = read_json(self.path / "run.json", version=VERSION)
        if missing := {"model", "data", "threat", "input_shape", "classes"} - set(facts):
            raise InputError(f"{self.path / 'run.json'} is damaged: it lacks {min(missing)!r}.")
        return facts

    def write_facts(self, facts: Mapping[str, Any]) -> None:
        write_json(self.path / "run.json", {"version": VERSION, **facts}, indent=2)

    def recipe_text(self) -> str | None:
        path = self.path / "recipe.toml"
        return path.read_text(encoding="utf-8") if path.is_file() else None

    def history(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        try:
            lines = path.read_text(encoding="utf-8").splitlines() if path.is_file() else []
            rows = [loads(line) for line in lines]
            return [{k: float(v) if isinstance(v, str) else v for k, v in r.items()} for r in rows]
        except (ValueError, AttributeError) as error:
            raise InputError(f"{path} is damaged: {error}.") from error

    def write_history(self, history: list[dict[str, Any]]) -> None:
        write_text(self.path / "metrics.jsonl", "".join(to_json(row) + "\n" for row in history))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system drops the lock if this process is killed."""
        lock = FileLock(self.path / ".lock", timeout=0)

        def acquire() -> None:
            if not self.exists():
                self._check_empty()
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock.acquire()
            except Timeout:
                raise InputError(f"Another process is writing to {self.path}.") from None
            except OSError as error:
                raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
            # What a killed process left half written.
            for leftover in self.path.glob(".partial-*"):
                leftover.unlink()

        collectives.on_main(acquire)
        try:
            yield
        finally:
            lock.release()

    def check_free(self, recipe: Mapping[str, Any], *, resume: bool, overwrite: bool) -> None:
        """Refuse to start ``recipe`` here if that would lose something or mix two runs."""
        if resume and overwrite:
            raise InputError("Choose either resume or overwrite.")
        if not self.holds_work():
            return
        if resume:
            self._check_same(recipe)
        elif not overwrite:
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, continue it with "
                "--resume, or replace it with --overwrite (in Python: resume=, overwrite=)."
            )

    def _check_empty(self) -> None:
        if self.path.is_file() or any(
            not each.name.startswith(".") for each in self.path.glob("*")
        ):
            raise InputError(f"{self.path} exists and is not a run folder. Choose another --out.")

    def holds_work(self) -> bool:
        kept = (self.weights, self.path / "results.json", *self.checkpoints.paths)
        return any(path.exists() for path in kept)

    def _check_same(self, recipe: Mapping[str, Any]) -> None:
        before, now = flattened(read_toml(self.path / "recipe.toml")), flattened(recipe)
        changes = [
            f"  {key} was {before.get(key, 'unset')!r}, and is now {now.get(key, 'unset')!r}"
            for key in sorted(before | now)
            if before.get(key) != now.get(key) and not key.startswith(_FREE_KEYS)
        ]
        if changes:
            cause = f"Cannot resume {self.path}: the recipe changed."
            advice = f"To go on as it began, give {self.path / 'recipe.toml'} as the recipe."
            raise InputError("\n".join([cause, *changes, advice]))

    def start(self, recipe: Mapping[str, Any] | None, facts: Mapping[str, Any]) -> None:
        """Remove the files of any earlier run, though none of the user's, and begin anew."""
        for name in _OUR_FILES:
            (self.path / name).unlink(missing_ok=True)
        for name in _OUR_FOLDERS:
            shutil.rmtree(self.path / name, ignore_errors=True)
        self.write_facts(facts)
        if recipe:
            write_text(self.path / "recipe.toml", tomli_w.dumps(recipe))
        write_json(self.path / "environment.json", _environment(), indent=2)


def _environment() -> dict[str, Any]:
    return {
        "version": VERSION,
        "margrave": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "threads": torch.get_num_threads(),
        "processes": collectives.world_size(),
    }


def default_folder(name: str, *, reuse: bool) -> Path:
    """Return the first free one of runs/NAME, runs/NAME-2, ...; to ``reuse``, the last one."""

    def choose() -> Path:
        paths = [Path("runs", name)]
        while paths[-1].exists():
            paths.append(Path("runs", f"{name}-{len(paths) + 1}"))
        return paths[-2] if reuse and len(paths) > 1 else paths[-1]

    collectives.join()
    return collectives.on_main(choose)
