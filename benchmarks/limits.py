"""The hardest single images, each in a process that may take only 2 GB more memory: python -m benchmarks.limits"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from aircraft_torch import LimitError, PixelLevelMAP


def squares(corners, side):
    return torch.cat([corners, corners + side], dim=1)


def crowded():
    """8,000 objects and 30,000 detections of one class"""
    objects = squares(torch.rand(8000, 2) * 1000, 20 + torch.rand(8000, 2) * 20)
    return objects[torch.randint(8000, (30_000,))] + torch.randn(30_000, 4) * 2, objects


def in_a_column():
    """the same, all in one column"""
    objects = squares(torch.arange(8000)[:, None] * torch.tensor([0.0, 10]), 30)
    return objects[torch.randint(8000, (30_000,))] + torch.randn(30_000, 4), objects


def chain():
    """a chain of 8,000 displaced matches"""
    objects = squares(torch.arange(8000)[:, None] * torch.tensor([10.0, 0]), 100)
    return torch.cat([objects[:1], objects[1:] - torch.tensor([6.0, 0, 6, 0])]), objects


def at_the_limit():
    """2,000 objects and 2,500 detections that all overlap"""
    return squares(torch.rand(2500, 2) * 10, 100), squares(torch.rand(2000, 2) * 10, 100)


def past_the_limit():
    """8,000 objects and 30,000 detections that all overlap"""
    return squares(torch.rand(30_000, 2), 100), squares(torch.rand(8000, 2), 100)


def attempt(case):
    torch.manual_seed(0)
    detections, objects = case()
    preds = {
        "boxes": detections,
        "scores": torch.linspace(1, 0, len(detections)),
        "labels": torch.zeros(len(detections), dtype=torch.int64),
    }
    target = {"boxes": objects, "labels": torch.zeros(len(objects), dtype=torch.int64)}
    torch.ones(1 << 20).sum()  # starts the threads, whose stacks are no part of the work
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2 * 10**9,) * 2)
    results = []
    for protocol in ("pixel", "coco"):
        start, metric = time.perf_counter(), PixelLevelMAP(protocol, max_detections=30_000)
        try:
            metric.update([preds], [target])
            outcome = f"mAP {metric.compute()['map']:.3f}"
        except LimitError:
            outcome = "refused"
        if (outcome == "refused") != (case is past_the_limit):
            raise SystemExit(f"{case.__doc__}: {outcome}")
        results.append(f"{protocol}: {outcome} in {time.perf_counter() - start:.2f} s")
    return f"{case.__doc__}, within 2 GB. {'; '.join(results)}"


if __name__ == "__main__":
    for case in (crowded, in_a_column, chain, at_the_limit, past_the_limit):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            print(pool.submit(attempt, case).result())
