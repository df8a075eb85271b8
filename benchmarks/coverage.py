"""How often the 95% intervals for mAP hold the true value, by simulation: python -m benchmarks.coverage"""

import numpy as np

from tests.cases import filled, simulated_detector

LEVELS, TRIALS, RESAMPLES = [64, 1024], 300, 300


def report(protocol, seed, images, skill=0.7):
    return filled(
        *simulated_detector(np.random.default_rng(seed), images, skill),
        batch=1000,
        protocol=protocol,
        levels=LEVELS,
        iou_thresholds=[0.5],
    ).report()


def share_holding(tables, true):
    """Over the levels with at least one object."""
    low, high = (np.array([table[end] for table in tables]) for end in ("low", "high"))
    return np.mean(((low <= true) & (true <= high))[~np.isnan(low)])


if __name__ == "__main__":
    print("| Protocol | Images | Objects in the smallest level | mAP | Paired difference |\n|---|--:|--:|--:|--:|")
    for protocol in ("pixel", "coco"):
        true, weaker = (np.array(report(protocol, TRIALS, 60_000, skill).levels()["map"]) for skill in (0.7, 0.6))
        for images in (30, 100, 500):
            intervals, differences = [], []
            for seed in range(TRIALS):
                one = report(protocol, seed, images)
                intervals.append(one.intervals(RESAMPLES))
                differences.append(one.compare(report(protocol, seed, images, 0.6), RESAMPLES))
            objects = np.mean([table[0]["objects"] for table in intervals])
            shares = share_holding(intervals, true), share_holding(differences, true - weaker)
            print(f"| {protocol} | {images} | {objects:.0f} | {shares[0]:.1%} | {shares[1]:.1%} |", flush=True)
