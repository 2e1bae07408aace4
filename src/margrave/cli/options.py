"""The arguments and flags that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from margrave.core.errors import InputError
from margrave.core.numbers import ADVICE, parse_number


def _number(text: str) -> float:
    try:
        return parse_number(text)
    except InputError:
        raise BadParameter(f"{ADVICE}, not {text!r}.") from None


def _a_fraction(require: float | None) -> float | None:
    if require is not None and not 0 <= require <= 1:
        raise InputError(f"--require takes a fraction from 0 to 1, such as 0.6, not {require}.")
    return require


Recipe = Annotated[
    str | None,
    Argument(help="A bundled recipe or a TOML file. Default: digits, or one that suits --data."),
]
Model = Annotated[
    str,
    Argument(help="A run folder, an ONNX file, package.module:factory, or a Hugging Face model."),
]
Data = Annotated[str | None, Option("--data", help="A data set's name or path.")]
Out = Annotated[Path | None, Option("--out", help="The folder to write. Default: under runs/.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe key, as in train.epochs=5."),
]
Norm = Annotated[str | None, Option("--norm", metavar="l2|linf", help="The threat's norm.")]
Radius = Annotated[str | None, Option("--radius", help="The threat's radius: 0.5, or 36/255.")]
Limit = Annotated[int | None, Option("--limit", min=1, help="Judge a sample of N test examples.")]
Seed = Annotated[
    int | None, Option("--seed", min=0, max=2**63 - 1, help="The seed of all that is random.")
]
Device = Annotated[str | None, Option("--device", help="cpu, cuda or cuda:N. Default: the best.")]
Effort = Annotated[
    str | None,
    Option("--effort", metavar="quick|default|complete", help="How hard to prove and attack."),
]
Require = Annotated[
    float | None,
    Option(
        "--require",
        metavar="FRACTION",
        parser=_number,
        callback=_a_fraction,
        help="Exit with code 3 below this accuracy: 0.6, or 37/60.",
    ),
]
Resume = Annotated[bool, Option("--resume", help="Continue interrupted work.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that --out holds.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Weights = Annotated[
    Path | None, Option("--weights", help="A factory's weights: safetensors or a state dict.")
]
Mean = Annotated[
    str | None, Option("--mean", help="What a foreign model wants subtracted: 0.49,0.48,0.45.")
]
Std = Annotated[str | None, Option("--std", help="What it then wants its inputs divided by.")]
