"""Image files as the pictures that a viewer would show."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securesplit.core import extras
from securesplit.core.errors import InputError
from securesplit.core.progress import report_progress

log = logging.getLogger(__name__)

_WHITE, _DEEP_WHITE = 255, 65_535
# Filters overshoot black and white by a little.
_OVERSHOOT = 0.25
# The further frames of these are previews or layers of the first.
_ONE_PICTURE = ("MPO", "PSD")
# Pillow widens the 16 bits of these to 32.
_DEEP = (("I", "PNG"), ("I", "PPM"))


class UnreadableImage(InputError):
    def __init__(self, message: str, path: Path = Path()) -> None:
        super().__init__(message)
        self.path = path


def optional(module: str) -> Any:
    return extras.optional(module, "vision", "Reading images")


def read_images(files: list[Path], size: int) -> NDArray[Any]:
    """Images x size x size x 3, from 0 to 255. They are bytes unless some file is finer than
    that: a 12-bit sensor's shades in a 16-bit file would otherwise be rounded away."""
    pil, operations = optional("PIL.Image"), optional("PIL.ImageOps")
    pixels: NDArray[Any] = np.empty((len(files), size, size, 3), np.uint8)
    unscaled: dict[int, tuple[float, float]] = {}
    animated = []
    for index, path in enumerate(files):
        try:
            with pil.open(path) as file:
                if file.format not in _ONE_PICTURE and getattr(file, "is_animated", False):
                    animated.append(path)
                image = operations.exif_transpose(file)
                if image.mode[0] not in "IF":
                    pixels[index] = _flattened(image).resize((size, size))
                else:
                    shades = np.asarray(image).astype(np.float32)
                    if image.mode.startswith("I;16") or (image.mode, file.format) in _DEEP:
                        shades *= _WHITE / _DEEP_WHITE
                    else:
                        unscaled[index] = shades.min(), shades.max()
                    pixels = pixels.astype(np.float32, copy=False)
                    pixels[index] = np.asarray(pil.fromarray(shades).resize((size, size)))[
                        ..., None
                    ]
        except (OSError, ValueError, SyntaxError, EOFError, pil.DecompressionBombError) as error:
            problem = f"Cannot read the image {path} ({error}). Replace or remove it."
            raise UnreadableImage(problem, path) from error
        report_progress("Reading images", index + 1, len(files))
    if unscaled:
        pixels[list(unscaled)] *= _WHITE / _white({files[at]: one for at, one in unscaled.items()})
    if animated:
        log.warning(
            "Only the first frame or page is read of files with several: %d, such as %s.",
            *(len(animated), animated[0]),
        )
    return np.asarray(pixels.clip(0, _WHITE, out=pixels))


def _flattened(image: Any) -> Any:
    """On white, as a viewer shows it, or on black if white would hide all that is drawn."""
    if image.mode in ("RGBA", "LA", "PA", "P") or "transparency" in image.info:
        image, pil = image.convert("RGBA"), optional("PIL.Image")
        clearest, densest = image.getextrema()[3]
        if clearest < _WHITE:
            flat = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image)
            if densest and flat.convert("L").getextrema()[0] >= 240:
                flat = pil.alpha_composite(pil.new("RGBA", image.size, "black"), image)
            image = flat
    return image.convert("RGB")


def _white(ranges: dict[Path, tuple[float, float]]) -> int:
    """Floats and signed or 32-bit integers name no white. One for all keeps dark images dark."""
    brightest = max(high for _, high in ranges.values())
    white = next((one for one in (1, _WHITE) if brightest <= one * (1 + _OVERSHOOT)), _DEEP_WHITE)
    for path, (low, high) in ranges.items():
        least = -_OVERSHOOT * min(white, _WHITE)
        if not least <= low <= high <= white * (1 + _OVERSHOOT):
            raise UnreadableImage(
                f"{path} holds values from {low:g} to {high:g}, which are no shades from black to "
                "white. Save the images with 8 or 16 unsigned bits, all on one scale.",
                path,
            )
    return white
