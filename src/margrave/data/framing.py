"""How a pretrained model wants an image file resized and cropped."""

from dataclasses import dataclass
from typing import Annotated

from PIL import Image
from pydantic import AfterValidator, PositiveInt

from margrave.core.settings import checked
from margrave.data.limits import MAX_IMAGE_PIXELS


def _a_filter(name: str) -> str:
    if name.upper() not in Image.Resampling.__members__:
        raise ValueError("Pillow has no such filter")
    return name


@checked
@dataclass(frozen=True, kw_only=True)
class Framing:
    """Resize an image, then cut ``size`` (height, width) out of its middle.

    ``resize`` is a (height, width), which may squash the image, or the length of its shorter
    side, which keeps its proportions, or None. ``resample`` names one of Pillow's filters.
    An odd margin leaves its spare pixel at the end or, with ``round_to_even``, wherever that
    makes the first margin even, as torchvision does.
    """

    size: tuple[PositiveInt, PositiveInt]
    resize: tuple[PositiveInt, PositiveInt] | PositiveInt | None
    resample: Annotated[str, AfterValidator(_a_filter)] = "bilinear"
    round_to_even: bool = False

    def __call__(self, image: Image.Image) -> Image.Image:
        """Frame an image that was decoded at its full size. What is too small gets black edges."""
        height, width = self.resized(image.height, image.width)
        if height * width > MAX_IMAGE_PIXELS:
            raise ValueError(f"resized for the model, it would have {width:,}×{height:,} pixels")
        image = image.resize((width, height), Image.Resampling[self.resample.upper()])
        top, left = self.corner(height, width)
        return image.crop((left, top, left + self.size[1], top + self.size[0]))

    def resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize or (height, width)
        shorter = min(height, width)
        return self.resize * height // shorter, self.resize * width // shorter

    def corner(self, height: int, width: int) -> tuple[int, int]:
        """Return the top left of the cut from a resized image."""
        top, left = (
            round(spare / 2) if self.round_to_even and spare > 0 else spare // 2
            for spare in (height - self.size[0], width - self.size[1])
        )
        return top, left
