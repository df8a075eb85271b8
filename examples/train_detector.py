"""Train a small detector on synthetic scenes, and see how small an aircraft it finds. Needs no network.

python examples/train_detector.py [--report detector.html]
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.ops import Conv2dNormActivation
from torchvision.transforms import v2

from aircraft_torch import PixelLevelMAP, SemanticMapDataset, collate_detection, evaluate_detector
from aircraft_torch.datasets.demo import draw_scenes

SIDE, CHANNELS = 256, 32
LEVELS = [16, 64, 256, 1024]  # the drawn aircraft cover from a few pixels to a few thousand


def small_fcos() -> FCOS:
    """FCOS on a five-stage backbone, with predictions at strides 8, 16, 32 and 64."""

    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(Conv2dNormActivation(inputs, outputs, stride=2), Conv2dNormActivation(outputs, outputs))

    body = nn.Sequential(
        Conv2dNormActivation(3, 16, stride=2), stage(16, 24), stage(24, 32), stage(32, 64), stage(64, 96)
    )
    backbone = BackboneWithFPN(body, {"2": "0", "3": "1", "4": "2"}, [32, 64, 96], CHANNELS)
    anchors = AnchorGenerator(((8,), (16,), (32,), (64,)), ((1.0,),) * 4)
    head = FCOSHead(CHANNELS, num_anchors=1, num_classes=1, num_convs=2)
    return FCOS(backbone, 1, SIDE, SIDE, anchor_generator=anchors, head=head, nms_thresh=0.4, score_thresh=0.1)


class Detector(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = small_fcos().to(memory_format=torch.channels_last)
        self.metric = PixelLevelMAP(levels=LEVELS)

    def training_step(self, batch: tuple[list[Tensor], list[dict]]) -> Tensor:
        return sum(self.model(*batch).values())

    def validation_step(self, batch: tuple[list[Tensor], list[dict]]) -> None:
        images, targets = batch
        self.metric.update(self.model(images), targets)

    def on_validation_epoch_end(self) -> None:
        result = self.metric.compute()
        self.metric.reset()
        self.log_dict(result)
        scores = "  ".join(f"{key} {value:.2f}" for key, value in result.items() if key.startswith("map"))
        self.print(f"epoch {self.current_epoch + 1} (synthetic): {scores}")

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, int(self.trainer.estimated_stepping_batches))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def scenes(folder: Path, images: int, seed: int, transforms: v2.Transform | None = None) -> SemanticMapDataset:
    draw_scenes(folder, images, SIDE, seed)
    return SemanticMapDataset(folder / "images", folder / "labels", folder / "maps", transforms)


def main(options: argparse.Namespace, folder: Path) -> None:
    lightning.seed_everything(0)
    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    train_set = scenes(folder / "train", options.images, 0, v2.Compose([v2.RandomHorizontalFlip(), *to_float]))
    val_set = scenes(folder / "val", options.images // 8, 1, v2.Compose(to_float))
    loaders = (
        DataLoader(data, 8, shuffle=data is train_set, collate_fn=collate_detection) for data in (train_set, val_set)
    )

    detector = Detector()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with redirect_stdout(sys.stderr):
        lightning.Trainer(max_epochs=options.epochs, devices=1, num_sanity_val_steps=0, **quiet).fit(detector, *loaders)

    report = evaluate_detector(detector.model, scenes(folder / "test", options.images // 3, 2), levels=LEVELS)
    print("Synthetic data: drawn aircraft from 4 to 200 pixels long.", report.answer(), report, sep="\n\n")
    if options.report:
        report.save_html(options.report, {"data": "synthetic scenes"})
    if options.plot:
        figure = Figure(figsize=(10, 3.4), layout="constrained")
        left, right = figure.subplots(1, 2)
        report.plot(left, resamples=1000)
        report.plot_recall(right)
        figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--images", type=int, default=960, help="to train on")
    parser.add_argument("--report", metavar="FILE.html", help="also write a page")
    parser.add_argument("--plot", metavar="FILE.png", help="also draw mAP and recall by size")
    with TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
