"""Memory that an epoch adds to each DataLoader worker, on Linux: python -m benchmarks.workers [ROOT]"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from torch.utils.data import DataLoader

from aircraft_torch import FGVCAircraft
from benchmarks.photographs import dataset_root


def private_megabytes(_):
    """As a `collate_fn`, this runs in the worker."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1000


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        root = dataset_root(SimpleNamespace(root=sys.argv[1] if sys.argv[1:] else None, scratch=Path(scratch), seed=0))
        dataset = FGVCAircraft(root, size=(256, 256), cache=scratch, target_keys="all")
        print(f"The cache holds {dataset.cached_images().nbytes / 1e6:,.0f} MB.")
        for method in ("fork", "spawn"):
            for workers in (1, 2, 4):
                loader = DataLoader(
                    dataset, 8, True, num_workers=workers, collate_fn=private_megabytes, multiprocessing_context=method
                )
                readings = list(loader)
                growth = max(readings) - max(readings[:workers])
                print(f"{method}, {workers} workers: an epoch adds {growth:.1f} MB to a worker")
