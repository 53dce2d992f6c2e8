"""The map between the model's input and pixels in [0, 1]."""

import torch
from torch import Tensor

from ttahooks.errors import AdaptationError
from ttahooks.protocol.context import Normalization
from ttahooks.runtime.weights import full_precision


class Pixels:
    """A batch in [0, 1] and at least fp32, because colour operations clamp to that range.

    A stated normalisation is undone. Whatever still lies outside [0, 1] is mapped there by each channel's minimum
    and maximum over the batch.
    """

    def __init__(self, images: Tensor, normalize: Normalization | None) -> None:
        self.dtype = images.dtype
        images = full_precision(images) if images.is_floating_point() else images.float()
        axes = [0, *range(2, images.ndim)]
        low, high = images.amin(axes, keepdim=True)[0], images.amax(axes, keepdim=True)[0]
        black, span = torch.zeros_like(low), torch.ones_like(low)
        if normalize is not None:
            mean, std = (torch.as_tensor(v).to(images).view(-1, *low.shape[1:]) for v in normalize)
            if {len(mean), len(std)} - {1, len(low)}:
                raise AdaptationError(
                    f"normalize= has {len(mean)} means and {len(std)} deviations, but the images have {len(low)} "
                    "channels. Pass one value per channel."
                )
            black, span = -mean / std, 1 / std
        fits = ((low >= black - 0.01 * span) & (high <= black + 1.01 * span)).all()
        self.black = torch.where(fits, black, low)
        self.span = torch.where(fits, span, (high - low).clamp(min=1e-6))
        self.values = (images - self.black) / self.span

    def as_input(self, pixels: Tensor) -> Tensor:
        """Map altered pixels back to what the model expects."""
        images = torch.addcmul(self.black, pixels, self.span)
        return (images if self.dtype.is_floating_point else images.round()).to(self.dtype)
