"""What a reader finds at a path, before missing splits are made."""

from dataclasses import KW_ONLY, dataclass

from margrave.data.split import Split


@dataclass(frozen=True, eq=False)
class Found:
    """The splits that the files themselves define. ``train`` is everything if they define none."""

    train: Split
    _: KW_ONLY
    classes: tuple[str, ...]
    validation: Split | None = None
    test: Split | None = None
    box: tuple[float, float] | None = (0.0, 1.0)


def numbered(count: int) -> tuple[str, ...]:
    return tuple(str(index) for index in range(count))
