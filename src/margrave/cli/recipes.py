"""``margrave recipes``."""

import json
import tomllib
from typing import Annotated

from typer import Argument

from margrave.cli import options as flags
from margrave.core.errors import unknown
from margrave.recipes.catalogue import bundled_recipes, bundled_sweeps, description


def recipes(
    name: Annotated[str | None, Argument(help="The recipe or sweep to print.")] = None,
    as_json: flags.Json = False,
) -> None:
    """List the bundled recipes and sweeps, or print one to copy and change."""
    bundled = bundled_recipes() | bundled_sweeps()
    if name is None:
        about = {each: description(path) for each, path in bundled.items()}
        width = max(map(len, about))
        listing = "\n".join(f"{each:{width}}  {line}" for each, line in about.items())
        print(json.dumps(about) if as_json else listing)
        return
    if name not in bundled:
        raise unknown("recipe", name, bundled)
    text = bundled[name].read_text(encoding="utf-8")
    print(json.dumps(tomllib.loads(text)) if as_json else text.rstrip())
