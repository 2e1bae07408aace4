"""The recipes and sweeps that ship with the package."""

from pathlib import Path

_HERE = Path(__file__).parent


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_HERE.glob("bundled/*.toml"), key=lambda p: p.stem)}


def bundled_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_HERE.glob("sweeps/*.toml"))}


def description(path: Path) -> str:
    """Return the comment on a bundled file's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("#").strip()
