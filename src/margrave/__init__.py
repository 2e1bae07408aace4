"""Train robust classifiers, prove how robust they are, and attack them to check."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from margrave.core.errors import MargraveError, SoundnessError, UnboundedError

if TYPE_CHECKING:
    from margrave import attacks, layers, models, objectives, optim, plugins
    from margrave.auditing.cascade import audit
    from margrave.auditing.record import Audit
    from margrave.certificates.prove import certify
    from margrave.certificates.record import Certificate
    from margrave.data.loading import load_data
    from margrave.exporting.files import export
    from margrave.proofs.lipschitz.bound import lipschitz_bound
    from margrave.runs.loading import load
    from margrave.runs.predicting import predict
    from margrave.runs.report import report
    from margrave.runs.storing import store
    from margrave.runs.training import train
    from margrave.smoothing.certify import certify_smoothed
    from margrave.smoothing.record import SmoothedCertificate
    from margrave.threats.threat import Threat

__version__ = "0.1.0"

__all__ = [
    "Audit",
    "Certificate",
    "MargraveError",
    "SmoothedCertificate",
    "SoundnessError",
    "Threat",
    "UnboundedError",
    "attacks",
    "audit",
    "certify",
    "certify_smoothed",
    "export",
    "layers",
    "lipschitz_bound",
    "load",
    "load_data",
    "models",
    "objectives",
    "optim",
    "plugins",
    "predict",
    "report",
    "store",
    "train",
]

# Names load on first use, so that `margrave --help` does not wait for torch.
_HOMES = {
    "Audit": "auditing.record",
    "Certificate": "certificates.record",
    "SmoothedCertificate": "smoothing.record",
    "Threat": "threats.threat",
    "audit": "auditing.cascade",
    "certify": "certificates.prove",
    "certify_smoothed": "smoothing.certify",
    "export": "exporting.files",
    "lipschitz_bound": "proofs.lipschitz.bound",
    "load": "runs.loading",
    "load_data": "data.loading",
    "predict": "runs.predicting",
    "report": "runs.report",
    "store": "runs.storing",
    "train": "runs.training",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"margrave.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"margrave.{name}")
    raise AttributeError(f"module 'margrave' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
