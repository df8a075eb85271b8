"""How often the 95% intervals for mAP hold the true value, by simulation: python -m benchmarks.coverage

The population is the `coco10x` workload, with its classes merged into fewer. Test sets are drawn from it.
A weaker detector, for the paired difference, loses a tenth of the detections.
"""

import numpy as np

from aircraft_torch import PixelLevelMAP
from benchmarks import workloads

TRIALS, RESAMPLES = 100, 200


def report(protocol, preds, targets):
    metric = PixelLevelMAP(protocol)
    metric.update(preds, targets)
    return metric.report()


def share_holding(tables, true, cautioned=False):
    """Over the levels with a caution, or over those without."""
    low, high, caution = (np.array([table[key] for table in tables]) for key in ("low", "high", "caution"))
    held = ((low <= true) & (true <= high))[((caution != "") == cautioned) & ~np.isnan(low)]
    return f"{held.mean():.0%}" if len(held) >= 50 else "–"


def simulate(classes, protocol, rng):
    shape, preds, truth = workloads.make("coco10x", 2)
    preds, truth = (side | {"labels": side["labels"] % classes} for side in (preds, truth))
    lost = rng.random(len(preds["scores"])) < 0.1
    sides = preds, {key: column[~lost] for key, column in preds.items()}, truth
    strong, weak, targets = (workloads.batches(side, shape.images, shape.images, "cpu")[0] for side in sides)
    true, weaker = (np.array(report(protocol, found, targets).levels()["map"]) for found in (strong, weak))
    for images in (100, 2000) if classes == 80 else (50, 500):
        intervals, differences = [], []
        for _ in range(TRIALS):
            chosen = rng.integers(shape.images, size=images)
            one, other = (
                report(protocol, *([side[i] for i in chosen] for side in (found, targets))) for found in (strong, weak)
            )
            intervals.append(one.intervals(RESAMPLES))
            differences.append(one.compare(other, RESAMPLES))
        usual = np.nanmean([table["map"] for table in intervals], axis=0)
        plain = share_holding(intervals, true), share_holding(differences, true - weaker)
        yield images, *plain, share_holding(intervals, true, True), share_holding(intervals, usual, True)


if __name__ == "__main__":
    print("| Protocol | Classes | Images | mAP | Difference | Cautioned | Cautioned, own size |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for protocol, classes in (("pixel", 1), ("pixel", 8), ("pixel", 80), ("coco", 8)):
        for row in simulate(classes, protocol, np.random.default_rng(1)):
            print("|", " | ".join(map(str, (protocol, classes, *row))), "|", flush=True)
