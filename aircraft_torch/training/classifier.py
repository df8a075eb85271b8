"""A variant classifier as a Lightning module."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics.utilities.distributed import gather_all_tensors

from aircraft_torch.classification.accuracy import HierarchyAccuracy, MeanClassAccuracy
from aircraft_torch.datasets.hierarchy import Hierarchy
from aircraft_torch.errors import InputError
from aircraft_torch.training.augmentation import Preprocessing
from aircraft_torch.training.checkpoint import CHECKPOINT_FORMAT, CHECKPOINT_KEY
from aircraft_torch.training.loader import Batch
from aircraft_torch.training.network import create_network, create_network_for_crop


class AircraftClassifier(LightningModule):
    """A timm network, trained by SGD with cosine decay, for an `AircraftDataModule`. The defaults are the demo's.

    The network is made when training starts, from the data's classes.

    Args:
        arch: A timm model, such as resnet50.tv_in1k.
        pretrained: Start from its weights on the Hugging Face hub.
        weights: Start from the weights in this file.
        lr: The peak learning rate.
        momentum: SGD's momentum.
        weight_decay: The L2 penalty.
        warmup: The share of all steps over which the learning rate rises.
        label_smoothing: The label smoothing of the cross-entropy loss.
        compile: Run training steps through torch.compile.
        compile_mode: The mode of torch.compile; reduce-overhead uses CUDA graphs.
    """

    def __init__(
        self,
        arch: str = "resnet10t",
        pretrained: bool = False,
        weights: str | None = None,
        lr: float = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        warmup: float = 0.15,
        label_smoothing: float = 0.1,
        compile: bool = False,
        compile_mode: Literal["default", "reduce-overhead", "max-autotune"] = "default",
    ) -> None:
        super().__init__()
        if min(lr, momentum, weight_decay) < 0 or not (0 <= warmup <= 1 and 0 <= label_smoothing <= 1):
            raise InputError("lr, momentum and weight_decay cannot be negative; warmup and label_smoothing are 0 to 1")
        self.save_hyperparameters(logger=False)
        self.hierarchy: Hierarchy | None = None
        self._train_loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        self._test_batches: list[tuple[Tensor, Tensor]] = []
        self.test_scores = torch.empty(0)
        self.test_indices = torch.empty(0)

    def _attach(self, hierarchy: Hierarchy, network: nn.Module, img_size: tuple[int, int] | None) -> None:
        self.hierarchy = hierarchy
        self.network = network
        self.img_size = img_size
        self.train_accuracy = MeanClassAccuracy(len(hierarchy.classes("variant")))
        self.val_accuracy = HierarchyAccuracy(hierarchy)
        self.test_accuracy = HierarchyAccuracy(hierarchy)

    def setup(self, stage: str) -> None:
        """Make the network, and have the data normalised as its weights expect."""
        data: Any = self.trainer.datamodule  # type: ignore[attr-defined]
        annotations = data.annotations()
        if self.hierarchy is None:
            network, img_size = create_network_for_crop(
                self.hparams["arch"],
                len(annotations.classes("variant")),
                data.preprocessing.crop,
                self.hparams["pretrained"],
                self.hparams["weights"],
            )
            self._attach(annotations.hierarchy, network, img_size)
        if stage == "fit" and self.hparams["compile"]:
            # Compiling a method, and not the network, keeps the checkpoint's keys unchanged. CUDA graphs
            # overwrite their memory at every step, so they cannot be used with gradient accumulation.
            mode = self.hparams["compile_mode"] if self.trainer.accumulate_grad_batches == 1 else "default"
            self._train_loss = torch.compile(self._loss, mode=mode, dynamic=False)
        expected: Any = self.network.pretrained_cfg
        data.preprocessing = replace(data.preprocessing, mean=tuple(expected["mean"]), std=tuple(expected["std"]))
        self.preprocessing: Preprocessing = data.preprocessing
        self.synthetic = annotations.synthetic

    def forward(self, images: Tensor) -> Tensor:
        """`[B, variants]` logits."""
        return self.network(images)

    def _loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images)
        return cross_entropy(logits.float(), labels, label_smoothing=self.hparams["label_smoothing"]), logits

    def training_step(self, batch: Batch) -> Tensor:
        """One step, with no host sync."""
        loss, logits = (self._train_loss or self._loss)(batch.images, batch.labels)
        self.train_accuracy.update(logits, batch.labels)
        log = partial(self.log, on_step=False, on_epoch=True, prog_bar=True, batch_size=len(batch.labels))
        log("train_loss", loss, sync_dist=True)
        log("train_variant", self.train_accuracy)
        return loss

    def on_train_epoch_end(self) -> None:
        """Stop a run that has diverged, before it replaces its last good checkpoint."""
        if not self.trainer.callback_metrics["train_loss"].isfinite():
            raise InputError(f"the loss is no longer finite in epoch {self.current_epoch + 1}: lower the learning rate")

    def _probabilities(self, batch: Batch) -> Tensor:
        # Scores in half precision would tie, and differ from those of `Predictor`.
        with torch.autocast(self.device.type, enabled=False):
            return self.forward(batch.images).float().softmax(1)

    def validation_step(self, batch: Batch) -> None:
        """Add a batch to the validation score."""
        self.val_accuracy.update(self._probabilities(batch), batch.labels, batch.indices)

    def on_validation_epoch_end(self) -> None:
        """Log `val_variant`, `val_family` and `val_manufacturer`."""
        self._log_accuracies("val", self.val_accuracy)

    def test_step(self, batch: Batch) -> None:
        """Add a batch to the test score, and keep its probabilities."""
        scores = self._probabilities(batch)
        self.test_accuracy.update(scores, batch.labels, batch.indices)
        self._test_batches.append((scores, batch.indices))

    def on_test_epoch_end(self) -> None:
        """Log the accuracies, and put all DDP ranks' probabilities in `test_scores`, ordered by `test_indices`."""
        self._log_accuracies("test", self.test_accuracy)
        scores, indices = map(torch.cat, zip(*self._test_batches, strict=True))
        if self.trainer.world_size > 1:
            scores = torch.cat(gather_all_tensors(scores))
            indices = torch.cat(gather_all_tensors(indices))
        self.test_scores = scores[indices.argsort()].cpu()
        self.test_indices = indices.sort().values.cpu()
        self._test_batches = []

    def _log_accuracies(self, stage: str, metric: HierarchyAccuracy) -> None:
        accuracies = {f"{stage}_{level}": value for level, value in metric.compute().items()}
        # All DDP ranks have the same values, so the maximum changes nothing. Lightning warns without `sync_dist`.
        self.log_dict(accuracies, sync_dist=True, reduce_fx="max")
        metric.reset()

    def configure_optimizers(self) -> Any:
        """Fused SGD, with a linear warm-up and then cosine decay to 0, step by step."""
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise InputError("the cosine schedule needs a length: set a positive max_epochs or max_steps")
        settings = {key: self.hparams[key] for key in ("lr", "momentum", "weight_decay")}
        # Lightning cannot clip the gradients of a fused optimiser.
        optimizer = torch.optim.SGD(self.parameters(), **settings, fused=not self.trainer.gradient_clip_val)
        for parameter in self.parameters():  # fused SGD leaves these unset if float16 overflows in the first step
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        warmup_steps = int(self.hparams["warmup"] * steps)

        def factor(step: int) -> float:
            if step < warmup_steps:
                return (step + 1) / warmup_steps
            return (1 + math.cos(math.pi * (step - warmup_steps) / max(steps - warmup_steps, 1))) / 2

        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, factor), "interval": "step"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add all that `Predictor` needs, as plain data."""
        if self.hierarchy is not None:
            checkpoint[CHECKPOINT_KEY] = {
                "format": CHECKPOINT_FORMAT,
                "arch": self.hparams["arch"],
                "img_size": self.img_size,
                "hierarchy": self.hierarchy.to_dict(),
                "synthetic": self.synthetic,
                "preprocessing": asdict(self.preprocessing),
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make the network for `load_from_checkpoint`, which has no data module."""
        about = checkpoint[CHECKPOINT_KEY]
        hierarchy = Hierarchy(**about["hierarchy"])
        if self.hierarchy is None:
            img_size = about.get("img_size")
            network = create_network(self.hparams["arch"], len(hierarchy.classes("variant")), img_size=img_size)
            self._attach(hierarchy, network, img_size)
        elif self.hierarchy != hierarchy:
            raise InputError("the checkpoint was trained on other classes than the data has")
