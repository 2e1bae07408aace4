"""How a pretrained model wants an image file resized and cropped."""

from dataclasses import asdict, dataclass
from typing import Any

from PIL import Image


@dataclass(frozen=True, kw_only=True)
class Framing:
    """Resize an image, then cut ``size`` (height, width) out of its middle.

    ``resize`` is a (height, width), which may squash the image, or the length of its shorter
    side, which keeps its proportions, or None. ``resample`` names one of Pillow's filters.
    An odd margin leaves its spare pixel at the end or, with ``round_to_even``, wherever that
    makes the first margin even, as torchvision does.
    """

    size: tuple[int, int]
    resize: tuple[int, int] | int | None
    resample: str = "bilinear"
    round_to_even: bool = False

    def __call__(self, image: Image.Image) -> Image.Image:
        """Frame an image that was decoded at its full size. What is too small gets black edges."""
        if self.resize is not None:
            image = image.resize(self._resized(image), Image.Resampling[self.resample.upper()])
        height, width = self.size
        top, left = (
            round(spare / 2) if self.round_to_even and spare > 0 else spare // 2
            for spare in (image.height - height, image.width - width)
        )
        return image.crop((left, top, left + width, top + height))

    def _resized(self, image: Image.Image) -> tuple[int, int]:
        """Return Pillow's (width, height)."""
        if isinstance(self.resize, tuple):
            return self.resize[::-1]
        assert self.resize is not None
        width, height = (self.resize * side // min(image.size) for side in image.size)
        return width, height

    def record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Framing":
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in record.items()
        }
        return cls(**fields)
