"""Everything that can be said about one classification result on FGVC-Aircraft."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aircraft_torch.classification.decisions import UNCLASSIFIED, class_accuracy, classify, confusion_counts
from aircraft_torch.classification.retrieval import Retrieval, score_retrieval
from aircraft_torch.datasets.annotations import Annotations
from aircraft_torch.datasets.hierarchy import LEVELS
from aircraft_torch.rendering.table import Table, plain
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.statistics import class_mean_interval

SYNTHETIC_NOTE = "Synthetic data: these aircraft are drawn, and the figures say nothing about FGVC-Aircraft."


class ClassificationReport:
    """The official figures at one level, and what explains them. `evaluate_triplets` makes one.

    The scores may be on any device. The report keeps them, and all its tensors, on the CPU.

    Attributes:
        mean_class_accuracy: the official score.
        unclassified: how many of the split's images have no score.
        skipped: how many images of other splits had triplets.
        classes: the level's class names.
        images: the split's image names.
        scores: `[images, classes]`, with -inf for no score.
        target: `[images]` true classes.
        predicted: `[images]` decisions, with -1 for unclassified.
        accuracy: `[classes]`.
    """

    def __init__(
        self, annotations: Annotations, split: str, level: str, scores: Tensor, scored_level: str, skipped: int = 0
    ) -> None:
        scores = scores.detach().cpu()
        labels = annotations.labels(scored_level, split)
        self.annotations = annotations
        self.split = split
        self.level = level
        self.skipped = skipped
        self.classes = annotations.classes(level)
        self.images = list(labels)
        self.scores = scores
        self.target = torch.tensor(list(labels.values()), dtype=torch.int64, device="cpu")
        self._given = scores
        self._given_level = scored_level
        if level != scored_level:
            self.scores = annotations.hierarchy.roll_up(scores, scored_level, level)
            self.target = annotations.hierarchy.parents(scored_level, level)[self.target]
        self.predicted = classify(self.scores)
        self.accuracy = class_accuracy(self.predicted, self.target, len(self.classes))
        self.mean_class_accuracy = self.accuracy.nanmean().item()
        self.unclassified = int((self.predicted == UNCLASSIFIED).sum())
        self._class_sizes = torch.bincount(self.target, minlength=len(self.classes))

    def at(self, level: str) -> "ClassificationReport":
        """The same predictions at another level, which cannot be finer than their labels."""
        return ClassificationReport(self.annotations, self.split, level, self._given, self._given_level, self.skipped)

    @cached_property
    def curves(self) -> Retrieval:
        """Each class's precision-recall and ROC curves, with its AP and equal error rate."""
        return score_retrieval(self.scores, self.target)

    @property
    def confusion(self) -> Tensor:
        """`[classes, classes]` in class order, each row divided by its true class's number of images."""
        counts = confusion_counts(self.predicted, self.target, len(self.classes))
        return counts[:, :-1].double() / self._class_sizes[:, None]

    def _occupied_cells(self) -> list[dict[str, Any]]:
        """The confusion matrix's cells that are not empty, row by row. The matrix itself may be too large to make."""
        class_sizes = self._class_sizes.tolist()
        counts = Counter(zip(self.target.tolist(), self.predicted.tolist(), strict=True))
        return [
            {
                "class": self.classes[target],
                "taken_for": self.classes[predicted],
                "images": count,
                "share_of_class": count / class_sizes[target],
            }
            for (target, predicted), count in sorted(counts.items())
            if predicted != UNCLASSIFIED
        ]

    def per_class(self) -> Table:
        """Accuracy, AP and the ROC's equal error rate for each class."""
        columns = {"accuracy": self.accuracy, "ap": self.curves.ap, "roc_eer": self.curves.equal_error_rate}
        return Table(f"By {self.level}", {"class": self.classes, "images": self._class_sizes, **columns})

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for what is undefined."""
        per_class = {row["class"]: {key: row[key] for key in ("accuracy", "ap", "roc_eer")} for row in self.per_class()}
        about = {
            "split": self.split,
            "level": self.level,
            "synthetic": self.annotations.synthetic,
            "images": len(self.images),
        }
        figures = {
            "mean_class_accuracy": self.mean_class_accuracy,
            "unclassified": self.unclassified,
            "skipped": self.skipped,
        }
        return dict(plain({**about, **figures, "per_class": per_class}))

    def levels(self, confidence: float = 0.95) -> Table:
        """The official score with an interval, at every level that the predictions reach."""
        rows = []
        for level in LEVELS[LEVELS.index(self._given_level) :]:
            report = self if level == self.level else self.at(level)
            low, high = class_mean_interval(report.accuracy, report._class_sizes, confidence)
            rows.append(
                {
                    "level": level,
                    "classes": len(report.classes),
                    "accuracy": report.mean_class_accuracy,
                    "low": low.item(),
                    "high": high.item(),
                }
            )
        title = f"Mean class accuracy on the {self.split} split, with {confidence:.0%} intervals"
        return Table.of_rows(title, list(rows[0]), rows)

    def worst_classes(self, count: int = 10) -> Table:
        """The classes with the lowest accuracy, leaving out those without a mistake."""
        table = self.per_class()
        rows = sorted((row for row in table if row["accuracy"] < 1), key=lambda row: row["accuracy"])
        return Table.of_rows("Worst classes", table.columns, rows[:count])

    def confused_pairs(self, count: int = 10) -> Table:
        """The pairs in which the largest share of one class is taken for the other."""
        rows = [row for row in self._occupied_cells() if row["class"] != row["taken_for"]]
        rows.sort(key=lambda row: row["share_of_class"], reverse=True)
        return Table.of_rows("Most confused pairs", ["class", "taken_for", "images", "share_of_class"], rows[:count])

    def error_reach(self) -> Table:
        """How far the errors go. Those within the manufacturer include those within the family."""
        wrong = self.predicted != self.target
        named = wrong & (self.predicted != UNCLASSIFIED)
        kinds, outside = {}, named
        for coarse in LEVELS[LEVELS.index(self.level) + 1 :]:
            parents = self.annotations.hierarchy.parents(self.level, coarse)
            outside = named & (parents[self.predicted] != parents[self.target])
            kinds[f"within the {coarse}"] = named & ~outside
        kinds |= {"another manufacturer": outside, "unclassified": wrong & ~named}
        errors = torch.stack([mask.sum() for mask in kinds.values()])
        return Table(
            "Where the errors go",
            {"error": list(kinds), "images": errors, "share_of_errors": errors.double() / wrong.sum()},
        )

    def ordered_confusion(self) -> tuple[list[str], Tensor]:
        """The class names and `confusion`, with each manufacturer's and family's classes side by side."""
        order = self.annotations.hierarchy.order(self.level)
        return [self.classes[i] for i in order], self.confusion[order][:, order]

    def confusion_cells(self) -> Table:
        """The cells of `ordered_confusion` that are not empty."""
        order = self.annotations.hierarchy.order(self.level)
        position = {self.classes[index]: place for place, index in enumerate(order)}
        rows = sorted(self._occupied_cells(), key=lambda row: (position[row["class"]], position[row["taken_for"]]))
        return Table.of_rows("Confusion matrix", ["class", "taken_for", "share_of_class"], rows)

    def tables(self) -> dict[str, Table]:
        """All tables by name."""
        tables = {
            "levels": self.levels(),
            "worst_classes": self.worst_classes(),
            "confused_pairs": self.confused_pairs(),
        }
        return {
            **tables,
            "error_reach": self.error_reach(),
            "classes": self.per_class(),
            "confusion": self.confusion_cells(),
        }

    def answer(self) -> str:
        """The official score in one sentence."""
        split = f"synthetic {self.split}" if self.annotations.synthetic else self.split
        return f"Mean {self.level} accuracy on the {split} split is {self.mean_class_accuracy:.2%}."

    def remarks(self) -> list[str]:
        """How many images there are, how many were unclassified or skipped, and whether they are synthetic."""
        skipped = f"; {self.skipped:,} of other splits were skipped" if self.skipped else ""
        note = [SYNTHETIC_NOTE] if self.annotations.synthetic else []
        return [f"{len(self.images):,} images, {self.unclassified:,} unclassified{skipped}.", *note]

    def __repr__(self) -> str:
        return "\n".join([self.answer(), *self.remarks(), "", repr(self.levels())])

    def plot(self, ax: Any = None) -> Any:
        """Plot the confusion matrix, ordered by the hierarchy. Returns the figure and the axes."""
        from aircraft_torch.classification import plots
        from aircraft_torch.rendering.plots import axes_or_new

        hierarchy, (names, shares) = self.annotations.hierarchy, self.ordered_confusion()
        makers = hierarchy.parents(self.level, "manufacturer")[hierarchy.order(self.level)]
        return plots.confusion(names, shares.numpy(), makers.tolist(), axes_or_new(ax, plots.matrix_size(len(names))))

    def save_html(
        self, path: PathLike, settings: Mapping[str, Any] | None = None, history: Table | None = None
    ) -> None:
        """Write one self-contained page. `settings` are listed on it, and `history` gives learning curves."""
        from aircraft_torch.classification.page import classification_page

        classification_page(self, settings or {}, history).save(path)
