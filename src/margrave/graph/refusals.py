"""Why an operation has no bound, and what to do instead."""

from collections.abc import Sequence

from margrave.core.errors import UnboundedError

# Obstacles after these share a line for each reason.
SHOWN = 8
READS_VALUES = (
    "turns a value that depends on the input into a Python number, so the code that runs can "
    "change with the input; use tensor operations"
)
RANDOM = "draws random numbers, so its answer is not fixed; switch that off in evaluation mode"

_REASONS = (
    (
        ("attention", "transformer"),
        "the slope of attention has no limit; use `margrave audit` for this model",
    ),
    (
        ("layer_norm", "group_norm", "instance_norm", "rms_norm", "renorm"),
        "{name} divides by the input's own spread, so its slope has no useful limit; "
        "use BatchNorm or a fixed scale",
    ),
    (
        ("exp", "log", "sqrt", "pow", "square", "reciprocal", "var", "std", "glu"),
        "the slope of {name} has no limit; use an activation such as ReLU or tanh",
    ),
    (
        ("sign", "round", "floor", "ceil", "trunc", "hardshrink", "threshold", "argm", "argsort"),
        "{name} jumps; use a continuous function",
    ),
)


def reason(name: str) -> str:
    for words, text in _REASONS:
        if any(word in name for word in words) and "expand" not in name:
            return text.format(name=name)
    return f"{name} has no rule; rewrite it with the operators that docs/certificates.md lists"


def refusal(obstacles: Sequence[tuple[str, str]]) -> UnboundedError:
    """Return one error that lists every ``(module, reason)``."""
    places = list(dict.fromkeys(obstacles))
    width = max(len(place) for place, _ in places[:SHOWN])
    lines = [f"  {place:<{width}}  {why}" for place, why in places[:SHOWN]]
    for why in dict.fromkeys(why for _, why in places[SHOWN:]):
        lines.append(f"  {', '.join(p for p, other in places[SHOWN:] if other == why)}: {why}")
    count = "1 operation has" if len(places) == 1 else f"{len(places)} operations have"
    return UnboundedError(
        f"Cannot bound this model: {count} no global Lipschitz bound.\n"
        + "\n".join(lines)
        + "\nAttacks need no bound: `margrave audit` (mg.audit) still gives an attacked accuracy."
    )
