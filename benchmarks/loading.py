"""A DataLoader epoch of trainval, resized to 256 and randomly cropped to 224.

It is timed with uint8 batches, and with a flip and float normalisation in the workers, which costs both sides alike.
"""

from functools import partial

import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from aircraft_torch import FGVCAircraft
from aircraft_torch.datasets.cache import available_cores
from aircraft_torch.training.augmentation import IMAGENET_MEAN, IMAGENET_STD
from benchmarks import photographs
from benchmarks.timing import Row, check_agreement, compare, race, show


def to_bytes(crop):
    return v2.Compose([v2.RandomCrop(crop), v2.PILToTensor()])


def to_floats(crop):
    normalise = v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)
    return v2.Compose([v2.RandomCrop(crop), v2.RandomHorizontalFlip(), v2.ToImage(), *normalise])


def stock_dataset(root, resize, transform):
    return torchvision.datasets.FGVCAircraft(root, transform=v2.Compose([v2.Resize(resize), transform]))


def epoch(make_dataset):
    loader = DataLoader(make_dataset(), 64, shuffle=True, num_workers=available_cores())
    return sum(labels.sum().item() for _, labels in loader)


def run(options):
    root = photographs.dataset_root(options)
    cache = options.scratch / "cache"
    yield Row(
        "Building the cache of trainval at 256",
        show(race({"": partial(FGVCAircraft, root, size=256, cache=cache)}, 1)[""].seconds),
    )
    for kind, transform, targets in (("uint8", to_bytes(224), (2, 8)), ("float", to_floats(224), (None, None))):
        sized = partial(FGVCAircraft, root, transform=transform, size=256)
        datasets = {
            "stock": partial(stock_dataset, root, 256, transform),
            "size": sized,
            "cache": partial(sized, cache=cache),
        }
        times = race({name: partial(epoch, make) for name, make in datasets.items()}, 3)
        check_agreement(times, 0)
        for option, target in zip(("size", "cache"), targets, strict=True):
            yield compare(
                f"DataLoader epoch, {kind}, `{option}=`", times[option], "torchvision", times["stock"], target
            )
