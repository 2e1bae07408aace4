"""Why an operation has no bound, and what to do instead."""

from collections.abc import Sequence

from margrave.core.errors import UnboundedError

# Obstacles after these share a line for each reason.
SHOWN = 8
READS_VALUES = (
    "turns a value that depends on the input into a Python number, as an `if` does, so the code "
    "that runs can change with the input; use tensor operations"
)
LEAVES = "hands a value that depends on the input to NumPy or the like; use tensor operations"
SELECTS = "selects entries by the input's values, so it can jump; use a fixed mask"
READS_LAYOUT = (
    "asks for {name}, so the code that runs can change with the input's memory layout; "
    "call .contiguous() without asking"
)
REBINDS = "swaps a tensor's memory by {name}, which no trace follows; use the new tensor instead"
VIEW_OR_COPY = (
    "reads a tensor that an in-place write may or may not have changed, since {name} gives a view "
    "in some runs and a copy in others; use .clone() or .view(), or do not write in place"
)
OVERLAPS = "writes in place to entries that it also reads, in no fixed order; .clone() the operand"
SCRIPT_WRITES = "writes in place from TorchScript or an extension, which cannot be followed"
SCRIPT_HIDES = "is TorchScript that sets attributes or reads layouts; give the original nn.Module"
REMEMBERS = "uses a tensor kept from an earlier input, so it keeps state; switch that off"
KEEPS_STATE = (
    "changes from call to call, so the model keeps state; switch that off in evaluation mode"
)
SWALLOWS = "catches an error of PyTorch's, so its path may differ from its trace; remove the `try`"
MAY_FAIL = "could catch an error that {name} raises for some inputs; move it out of `try` or `with`"
RANDOM = "draws random numbers, so its answer is not fixed; switch that off in evaluation mode"
ATTENTION = "the slope of attention has no limit; use `margrave audit` for this model"
SMOOTHING = (
    "Smoothing gives any model a guarantee with 99.9% confidence: `margrave certify MODEL --smooth "
    "auto` (mg.certify_smoothed). Fine-tune for its noise first, with `margrave run --model MODEL "
    "--data DATA --smooth auto`."
)

_REASONS = {
    "transformer_encoder_layer_fwd": ATTENTION,
    "layer_norm group_norm instance_norm rms_norm fused_rms_norm": (
        "{name} divides by the input's own spread, so its slope has no useful limit; "
        "use BatchNorm or a fixed scale"
    ),
    "exp exp2 expm1 log log2 log10 log1p logit sqrt rsqrt square reciprocal var glu tan": (
        "the slope of {name} has no limit; use an activation such as ReLU or tanh"
    ),
    "pow": "pow has a rule only inside a norm or GELU; alone, a power's slope can be unlimited",
    "sign sgn round floor ceil trunc frac hardshrink argmax argmin argsort": (
        "{name} jumps; use a continuous function"
    ),
}


def reason(name: str) -> str:
    """Say why an operation is refused. One that is not listed here may well have a bound."""
    if "attention" in name:
        return ATTENTION
    plain = name.lstrip("_").removeprefix("native_")
    for names, text in _REASONS.items():
        if plain in names.split():
            return text.format(name=name)
    return f"margrave has no rule for {name}; use the operators that docs/operators.md lists"


def listing(obstacles: Sequence[tuple[str, str]]) -> str:
    """Lay out every ``(module, reason)`` as a table."""
    places = list(dict.fromkeys(obstacles))
    width = max(len(place) for place, _ in places[:SHOWN])
    lines = [f"  {place:<{width}}  {why}" for place, why in places[:SHOWN]]
    for why in dict.fromkeys(why for _, why in places[SHOWN:]):
        lines.append(f"  {', '.join(p for p, other in places[SHOWN:] if other == why)}: {why}")
    return "\n".join(lines)


def refusal(obstacles: Sequence[tuple[str, str]]) -> UnboundedError:
    count = len(set(obstacles))
    subject = "1 operation is" if count == 1 else f"{count} operations are"
    return UnboundedError(
        f"Cannot bound this model: {subject} in the way.\n{listing(obstacles)}\n"
        "Attacks need no bound: `margrave audit` (mg.audit) still gives an attacked accuracy.\n"
        + SMOOTHING
    )


def refuse(obstacles: Sequence[tuple[str, str]]) -> None:
    if obstacles:
        raise refusal(obstacles)
