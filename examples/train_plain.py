"""The baseline in plain PyTorch: a DataLoader, torchvision's ResNet, and the official score.

python examples/train_plain.py                                        # synthetic demo data, no network
python examples/train_plain.py --root data --size 256 256 --pretrained --lr 0.025 --epochs 60
"""

import argparse
from tempfile import TemporaryDirectory

import torch
from torch.utils.data import DataLoader
from torchvision.models import resnet18
from torchvision.transforms import v2

from aircraft_torch import FGVCAircraft, HierarchyAccuracy
from aircraft_torch.datasets.demo import draw_demo_dataset
from aircraft_torch.training.augmentation import IMAGENET_MEAN, IMAGENET_STD


def main(options: argparse.Namespace, scratch: str) -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    root = options.root or draw_demo_dataset(scratch)
    size = options.size
    crop = [side * 7 // 8 for side in size]

    normalise = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    augment = v2.Compose([v2.RandomCrop(crop), v2.RandomHorizontalFlip(), *normalise])
    train_set = FGVCAircraft(root, "trainval", transform=augment, size=size, cache=options.cache or scratch)
    test_set = FGVCAircraft(root, "test", transform=v2.Compose([v2.CenterCrop(crop), *normalise]), size=size)
    loader = DataLoader(train_set, options.batch_size, shuffle=True, drop_last=True, num_workers=options.workers)
    data = "synthetic" if train_set.annotations.synthetic else "FGVC-Aircraft"

    model = resnet18(weights="DEFAULT" if options.pretrained else None)
    model.fc = torch.nn.Linear(model.fc.in_features, len(train_set.classes))
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), options.lr, momentum=0.9, weight_decay=5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, options.epochs * len(loader))

    for epoch in range(1, options.epochs + 1):
        for images, labels in loader:
            logits = model(images.to(device, memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels.to(device), label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch} on {data} data: last loss {loss.item():.3f}")

    model.eval()
    metric = HierarchyAccuracy(test_set.hierarchy).to(device)
    with torch.inference_mode():
        for images, labels in DataLoader(test_set, options.batch_size, num_workers=options.workers):
            metric.update(model(images.to(device)), labels.to(device))
    for level, accuracy in metric.compute().items():
        print(f"mean {level} accuracy on the {data} test split: {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", help="FGVC-Aircraft's root; without it, a synthetic set is drawn")
    parser.add_argument("--cache", help="a folder that keeps decoded images between runs")
    parser.add_argument("--size", type=int, nargs=2, default=[72, 108], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--pretrained", action="store_true", help="start from torchvision's ImageNet weights")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--workers", type=int, default=0)
    with TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
