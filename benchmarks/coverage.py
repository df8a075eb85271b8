"""How often the 95% intervals for mAP hold the true value, by simulation: python -m benchmarks.coverage

A population is the `coco10x` workload, whole or as one class. Test sets are drawn from it, and a weaker
detector loses a tenth of the detections.
"""

import numpy as np

from aircraft_torch import PixelLevelMAP
from benchmarks import workloads

TRIALS, RESAMPLES = 150, 200


def report(protocol, preds, targets):
    metric = PixelLevelMAP(protocol)
    metric.update(preds, targets)
    return metric.report()


def share_holding(tables, true):
    """Over all levels that have an interval, the one that holds everything included."""
    low, high = (np.array([table[end] for table in tables]) for end in ("low", "high"))
    return np.mean(((low <= true) & (true <= high))[~np.isnan(low)])


def simulate(classes, protocol, rng):
    shape, preds, truth = workloads.make("coco10x", 1)
    preds, truth = (side | {"labels": side["labels"] % classes} for side in (preds, truth))
    lost = rng.random(len(preds["scores"])) < 0.1
    sides = preds, {key: column[~lost] for key, column in preds.items()}, truth
    strong, weak, targets = (workloads.batches(side, shape.images, shape.images, "cpu")[0] for side in sides)
    true, weaker = (np.array(report(protocol, found, targets).levels()["map"]) for found in (strong, weak))
    for images in (30, 100, 500):
        intervals, differences = [], []
        for _ in range(TRIALS):
            chosen = rng.integers(shape.images, size=images)
            one, other = (
                report(protocol, *([side[i] for i in chosen] for side in (found, targets))) for found in (strong, weak)
            )
            intervals.append(one.intervals(RESAMPLES))
            differences.append(one.compare(other, RESAMPLES))
        yield f"{share_holding(intervals, true):.0%}, {share_holding(differences, true - weaker):.0%}"


if __name__ == "__main__":
    print("Each cell: the interval for mAP, and that for a paired difference.\n")
    print("| Classes | Protocol | 30 images | 100 images | 500 images |\n|--:|---|--:|--:|--:|")
    for classes in (1, 80):
        for protocol in ("pixel", "coco"):
            print(
                f"| {classes} | {protocol} | {' | '.join(simulate(classes, protocol, np.random.default_rng(0)))} |",
                flush=True,
            )
