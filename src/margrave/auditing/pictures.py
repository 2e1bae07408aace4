"""Pictures as text, for records and pages."""

import base64
import io

import numpy as np
from PIL import Image

LONGEST_SIDE = 256


def png_text(pixels: np.ndarray) -> str:
    """Encode (height, width, channels) bytes as a small PNG, in base64."""
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
