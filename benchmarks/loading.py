"""A DataLoader epoch of trainval: resize to 256, random crop of 224, flip, and conversion to a normalised tensor."""

from functools import partial

import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from aircraft_torch import FGVCAircraft
from aircraft_torch.datasets.cache import available_cores
from aircraft_torch.training.augmentation import IMAGENET_MEAN, IMAGENET_STD
from benchmarks import photographs
from benchmarks.timing import check_agreement, compare, race, show


def after_resize(crop):
    normalise = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)
    return v2.Compose([v2.RandomCrop(crop), v2.RandomHorizontalFlip(), *normalise])


def stock_dataset(root, resize, crop):
    return torchvision.datasets.FGVCAircraft(root, transform=v2.Compose([v2.Resize(resize), after_resize(crop)]))


def epoch(make_dataset):
    loader = DataLoader(make_dataset(), 64, shuffle=True, num_workers=available_cores())
    return sum(labels.sum().item() for _, labels in loader)


def run(options):
    root = photographs.dataset_root(options)
    sized = partial(FGVCAircraft, root, transform=after_resize(224), size=256)
    cached = partial(sized, cache=options.scratch / "cache")
    build = race({"": cached}, 1)[""].seconds
    datasets = {"stock": partial(stock_dataset, root, 256, 224), "size": sized, "cache": cached}
    times = race({name: partial(epoch, make) for name, make in datasets.items()}, 4)
    check_agreement(times, 0)
    yield compare("DataLoader epoch, `size=`", times["size"], "torchvision", times["stock"], 2)
    yield compare(
        "DataLoader epoch, `cache=`",
        times["cache"],
        "torchvision",
        times["stock"],
        8,
        f"building the cache {show(build)}",
    )
