"""Observations of any structure as one padded vector: an image, if there is one, and the rest."""

import math
from collections.abc import Sequence
from typing import Any

MAX_OBSERVATION = 65_536
SMALLEST_IMAGE = 10  # pixels along a side; a smaller array is flattened instead
Shape = tuple[int, ...]


class Flattener:
    """Writes observations into one padded vector. `shapes` has each agent's list of array shapes.

    An image has three axes, with at most 16 channels first or last. The first one found sets the
    image shape for all agents. It is shrunk by a whole factor to fit within `side` pixels.
    """

    def __init__(self, shapes: Sequence[Sequence[Shape]], side: int) -> None:
        self._source = next((s for own in shapes for s in own if _as_image(s)), None)
        self._places = [own.index(self._source) if self._source in own else -1 for own in shapes]
        self.image, self._pixels = None, 0
        if self._source:
            height, width, channels = self._full = _as_image(self._source) or (0, 0, 0)
            shrink = math.ceil(max(height, width) / side)
            self._factors = [max(1, min(shrink, n // SMALLEST_IMAGE)) for n in (height, width)]
            self.image = (height // self._factors[0], width // self._factors[1], channels)
            self._pixels = math.prod(self.image)
        self.size = self._pixels + max(
            sum(math.prod(shape) for i, shape in enumerate(own) if i != place)
            for own, place in zip(shapes, self._places, strict=True)
        )

    def write(self, slot: int, arrays: Sequence[Any], out: Any) -> None:
        """Fill `out` `[*B, size]` from arrays `[*B, *shape]`, in NumPy or in torch."""
        batch, at = out.shape[:-1], self._pixels
        for index, array in enumerate(arrays):
            if index == self._places[slot]:
                out[..., : self._pixels] = self._shrunk(array, batch).reshape(*batch, -1)
            else:
                flat = array.reshape(*batch, -1)
                out[..., at : at + flat.shape[-1]] = flat
                at += flat.shape[-1]

    def _shrunk(self, image: Any, batch: Shape) -> Any:
        assert self.image and self._source
        (height, width, channels), (down, across) = self.image, self._factors
        if self._source[:2] != self._full[:2]:
            image = image.swapaxes(-3, -2).swapaxes(-2, -1)
        image = image.reshape(*batch, *self._full)[..., : height * down, : width * across, :]
        rows = image.reshape(*batch, height, down, width * across * channels).mean(-2)
        return rows.reshape(*batch, height, width, across, channels).mean(-2)


def _as_image(shape: Shape) -> tuple[int, int, int] | None:
    if len(shape) != 3:
        return None
    height, width, channels = (*shape[1:], shape[0]) if shape[0] < shape[2] else shape
    return (
        (height, width, channels)
        if min(height, width) >= SMALLEST_IMAGE and channels <= 16
        else None
    )
