"""How often the reports' conclusions are true, by simulation with scripted detectors.

    python -m benchmarks.conclusions [limits] [intervals] [accuracy] [--coco instances.json] [--seed N]

Object sizes are log-normal. With --coco, every case also runs on the sizes, classes and images of that file.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from aircraft_torch.utils.statistics import class_mean_interval
from benchmarks.scripted import Objects, coco_objects, draw_images, evaluate, gradual, log_normal_objects, luck

Draw = Callable[[], Objects]
RESAMPLES = 100
LIMIT = 200  # pixels, where the gradual detectors reach a recall of 0.5


def share(outcomes: Sequence[bool], at_least: int = 100) -> str:
    return f"{np.mean(outcomes):.1%}" if len(outcomes) >= at_least else "–"


def holds(low: float | None, true: float, high: float | None) -> bool:
    return (low is None or low <= true) and (high is None or true <= high)


def size_trials(
    rng: np.random.Generator, draw: Draw, trials: int, detector: Callable, correlation: float, target: float
) -> list[str]:
    """How often a limit is named, is within 25% and is inside its interval, and how often bins' intervals hold."""
    named, close, two_sided, one_sided, bins_covered = [], [], [], [], []
    for _ in range(trials):
        objects = draw()
        recall, limit = detector(objects.pixels)
        report = evaluate(objects, luck(rng, objects, correlation) < recall)
        row = report.smallest_size(target)[0]
        named.append(row["verdict"] == "reached")
        if limit is not None:
            close.append(named[-1] and abs(row["pixels"] / limit - 1) <= 0.25)
            if named[-1] and (row["low_pixels"] or row["sure_pixels"]):
                covered = two_sided if row["low_pixels"] and row["sure_pixels"] else one_sided
                covered.append(holds(row["low_pixels"], limit, row["sure_pixels"]))
        for bin_ in report.recall_by_size(recall=target):
            true = recall[(objects.pixels >= bin_["from_pixels"]) & (objects.pixels <= bin_["to_pixels"])].mean()
            if not math.isnan(bin_["low"]):
                bins_covered.append(holds(bin_["low"], true, bin_["high"]))
    return [share(outcomes, trials // 4) for outcomes in (named, close, two_sided, one_sided, bins_covered)]


def limits(rng: np.random.Generator, sets: dict[str, Callable[..., Objects]], trials: int) -> Iterator[list]:
    def cut_off(top: float, pixels: np.ndarray) -> tuple[np.ndarray, float]:
        """Anywhere in the gap after the 15th to 30th smallest object."""
        below = np.sort(pixels)[rng.integers(14, 30)]
        limit = rng.uniform(below, pixels[pixels > below].min())
        return top * (pixels >= limit), math.ceil(limit)

    def flat(recall: float, pixels: np.ndarray) -> tuple[np.ndarray, None]:
        return np.full(len(pixels), recall), None

    def rising(width: float, pixels: np.ndarray) -> tuple[np.ndarray, float]:
        return gradual(LIMIT, width)(pixels), LIMIT

    cases = [
        ("cut-off, then recall 1", partial(cut_off, 1.0), 0, 0.5),
        ("cut-off, then recall 0.9", partial(cut_off, 0.9), 0, 0.5),
        ("steep rise", partial(rising, 0.3), 0, 0.5),
        ("slow rise, correlated", partial(rising, 0.8), 0.4, 0.5),
        ("recall 0.6 at every size", partial(flat, 0.6), 0, 0.5),
        ("the same, correlated", partial(flat, 0.6), 0.4, 0.5),
        ("recall 0.9, target 0.8", partial(flat, 0.9), 0, 0.8),
    ]
    yield ["Detector", "Sizes", "Images", "Names a limit", "Within 25%", "Interval", "Open interval", "Bins"]
    for name, *case in cases:
        for sizes, draw in sets.items():
            for images in (25, 60, 200) if sizes == "log-normal" else (100,):
                # Repeated images would repeat the few smallest sizes, so the real set is used as it is.
                one_set = partial(draw, images) if sizes == "log-normal" else partial(draw, None)
                yield [name, sizes, images, *size_trials(rng, one_set, trials, *case)]


def interval_trials(rng: np.random.Generator, draw: Draw, trials: int, protocol: str) -> list[str]:
    """The share of levels that get an interval, and how often those for mAP and for a difference hold the mean."""

    def two_models() -> list:
        objects = draw()
        recall = gradual(50, 1.5)(objects.pixels)
        chance = luck(rng, objects, 0.3)
        seed = rng.integers(2**32)
        return [
            evaluate(objects, chance < f * recall, np.random.default_rng(seed), protocol=protocol) for f in (1, 0.9)
        ]

    means = np.nanmean([[report.levels()["map"] for report in two_models()] for _ in range(5 * trials)], axis=0)
    printed, covered = [], ([], [])
    for _ in range(trials):
        better, worse = two_models()
        tables = better.intervals(RESAMPLES), better.compare(worse, RESAMPLES)
        printed += [not math.isnan(low) for low in tables[0]["low"]]
        for table, true, outcomes in zip(tables, (means[0], means[0] - means[1]), covered, strict=True):
            rows = zip(table["low"], true, table["high"], strict=True)
            outcomes += [holds(*row) for row in rows if not math.isnan(row[0])]
    return [share(outcomes) for outcomes in (printed, *covered)]


def intervals(rng: np.random.Generator, sets: dict[str, Callable[..., Objects]], trials: int) -> Iterator[list]:
    yield ["Protocol", "Sizes", "Classes", "Images", "Levels with an interval", "mAP", "Difference"]
    cases = [("pixel", classes, images) for classes in (1, 8, 80) for images in (25, 100, 500)]
    for protocol, classes, images in [*cases, ("coco", 8, 50), ("coco", 80, 200)]:
        draw = partial(sets["log-normal"], images, classes)
        yield [protocol, "log-normal", classes, images, *interval_trials(rng, draw, trials, protocol)]
    for protocol, images in (("pixel", 30), ("pixel", 100), ("coco", 100)) if "COCO" in sets else ():
        classes = len(set(sets["COCO"](None).label))
        yield [
            protocol,
            "COCO",
            classes,
            images,
            *interval_trials(rng, partial(sets["COCO"], images), trials, protocol),
        ]


def accuracy(rng: np.random.Generator, _: object, trials: int) -> Iterator[list]:
    yield ["Classes", "Images in each", "Mean class accuracy"]
    for classes, images in ((100, 33), (12, 5), (2, 250)):
        counts = torch.full((classes,), images)
        covered = []
        for true in rng.beta(8, 2, (10 * trials, classes)):
            low, high = class_mean_interval(torch.from_numpy(rng.binomial(images, true) / images), counts, 0.95)
            covered.append(holds(low.item(), true.mean(), high.item()))
        yield [classes, images, share(covered)]


def main() -> None:
    suites = {"limits": limits, "intervals": intervals, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument("--coco", type=Path, metavar="FILE", help="COCO annotations")
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--trials", type=int, default=300)
    options = parser.parse_args()
    torch.set_num_threads(1)  # the tensors are tiny

    for suite in options.suites or suites:
        rng = np.random.default_rng(options.seed)
        sets = {"log-normal": partial(log_normal_objects, rng)}
        if options.coco:
            real = coco_objects(options.coco)
            sets["COCO"] = lambda images, real=real, rng=rng: real if images is None else draw_images(rng, real, images)
        for number, row in enumerate(suites[suite](rng, sets, options.trials)):
            print("|", " | ".join(map(str, row)), "|", flush=True)
            if not number:
                print("|---" * len(row) + "|")
        print()


if __name__ == "__main__":
    main()
