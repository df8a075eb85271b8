"""Crop, flip and normalise whole batches on their device, with different random parameters for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from aircraft_torch.errors import InputError
from aircraft_torch.utils.tensors import send

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """From `[B, H, W, 3]` uint8 images of the size `resize` to a network's channels-last `[B, 3, h, w]` input.

    Args:
        resize: the (height, width) of the images that come in.
        crop: the (height, width) of those that go out.
        flip: in training, mirror half of the images.
        zoom: in training, the crop's side shrinks by a random share of up to this, and is scaled back up.
        mean: of each channel, on a scale of 0 to 1.
        std: of each channel, on the same scale.
    """

    resize: tuple[int, int]
    crop: tuple[int, int]
    flip: bool = True
    zoom: float = 0.0
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    def __post_init__(self) -> None:
        if not all(0 < inner <= outer for inner, outer in zip(self.crop, self.resize, strict=True)):
            raise InputError(f"the crop {self.crop} must fit in the resized image {self.resize}")
        if not 0 <= self.zoom < 1:
            raise InputError(f"zoom must be at least 0 and below 1, not {self.zoom}")

    def centre(self, images: Tensor) -> Tensor:
        """The central crop, for evaluation."""
        top, left = (round((outer - inner) / 2) for outer, inner in zip(self.resize, self.crop, strict=True))
        height, width = self.crop
        return self._normalise(images[:, top : top + height, left : left + width].permute(0, 3, 1, 2).float())

    def random(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """A random crop and flip of each image, as one resampling. The generator is the CPU's on every device."""
        draws = torch.rand(images.shape[0], 4, generator=generator, dtype=torch.float64, device="cpu")
        image_size, crop_size = draws.new_tensor([self.resize, self.crop]).flip(1)  # each is (width, height)
        window = crop_size * (1 - self.zoom * draws[:, 2:3])
        # The corner lies on a whole pixel, so that a crop without zoom is not blurred.
        corner = (draws[:, :2] * ((image_size - window).floor() + 1)).floor()
        scale = window / image_size
        centre = (2 * corner + window) / image_size - 1
        if self.flip:
            scale[:, 0] *= torch.where(draws[:, 3] < 0.5, -1, 1)
        affine = send(torch.cat([scale.diag_embed(), centre[..., None]], dim=2).numpy(), images.device, "float32")
        with torch.autocast(images.device.type, enabled=False):  # half precision is too coarse for pixel coordinates
            grid = affine_grid(affine, [images.shape[0], 3, *self.crop], align_corners=False)
            pixels = images.permute(0, 3, 1, 2).float()
            return self._normalise(grid_sample(pixels, grid, padding_mode="reflection", align_corners=False))

    def _normalise(self, pixels: Tensor) -> Tensor:
        mean, std = send([self.mean, self.std], pixels.device, "float32").mul_(255)[..., None, None]
        return pixels.sub_(mean).div_(std).contiguous(memory_format=torch.channels_last)
