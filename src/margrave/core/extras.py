"""Optional dependencies."""

from importlib import import_module
from types import ModuleType

from margrave.core.errors import MargraveError


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or name the command that installs the extra that holds it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MargraveError(
            f"This needs {module}, which comes with the extra margrave[{extra}]. "
            f'In your clone of margrave, run: pip install ".[{extra}]"'
        ) from error
