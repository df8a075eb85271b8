"""Time aircraft_torch beside its peers and print a table of ratios. The extra `bench` installs the peers.

Runs on a GPU if there is one. All data is generated, unless --root names a copy of FGVC-Aircraft.
"""

import argparse
import platform
import re
import sys
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from aircraft_torch import __version__
from aircraft_torch.datasets.cache import available_cores
from benchmarks import peers

SUITES = (
    "detection",
    "masks",
    "mask_files",
    "rotated",
    "drop_ins",
    "scaling",
    "reports",
    "small_parts",
    "commands",
    "label_files",
    "loading",
    "training",
)
PACKAGES = (
    "torch",
    "torchvision",
    "torchmetrics",
    "pillow",
    "numpy",
    "pyarrow",
    "lightning",
    "timm",
    "pycocotools",
    *peers.FAST,
)
READERS = ("globox", "supervision")


def hardware(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{available_cores()} cores of {named[1] if named else platform.processor()}"
    if device.type != "cuda":
        return cpu
    return f"{torch.cuda.get_device_name(device)} with CUDA {torch.version.cuda}, {cpu}"


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} not installed"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"some of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--root", type=Path, help="FGVC-Aircraft, for loading and training")
    parser.add_argument("--workloads", metavar="FILE.py", help="another generator, with `SHAPES` and `make`")
    parser.add_argument("--quick", action="store_true", help="leave out the detection runs that take minutes")
    options = parser.parse_args()
    if not {*options.suites} <= {*SUITES}:
        parser.error(f"the suites are {', '.join(SUITES)}")

    versions = [
        f"aircraft_torch {__version__}",
        f"Python {platform.python_version()}",
        *map(version, PACKAGES + READERS),
    ]
    print(f"Hardware: {hardware(options.device)}. Seed: {options.seed}.")
    print(f"Versions: {', '.join(versions)}.")
    print("\n| Work | Ours | Against | Theirs | Ratio | Target | Also |\n|---|--:|---|--:|--:|--:|---|")
    with TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for suite in options.suites or SUITES:
            for row in import_module(f"benchmarks.{suite}").run(options):
                print(row.markdown())
                sys.stdout.flush()


if __name__ == "__main__":
    main()
