"""Time aircraft_torch beside its peers and print a table of ratios. Needs the extra `bench`.

Runs on a GPU if there is one. All data is generated, unless --root names a copy of FGVC-Aircraft.
"""

import argparse
import platform
import re
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from aircraft_torch.datasets.cache import available_cores
from aircraft_torch.reports.page import versions

SUITES = ("detection", "scaling", "small_parts", "commands", "loading", "training")


def hardware(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{available_cores()} cores of {named[1] if named else platform.processor()}"
    return f"{torch.cuda.get_device_name(device)}, {cpu}" if device.type == "cuda" else cpu


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"some of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--root", type=Path, help="FGVC-Aircraft, for loading and training")
    parser.add_argument("--workloads", metavar="FILE.py", help="another generator, with `SHAPES` and `make`")
    options = parser.parse_args()
    if not {*options.suites} <= {*SUITES}:
        parser.error(f"the suites are {', '.join(SUITES)}")

    used = versions("numpy", "lightning", "timm", "pycocotools", "hotcoco", "ultrafast-pycocotools", "vernier")
    print(f"{hardware(options.device)}; seed {options.seed}")
    print(", ".join(f"{name} {version}" for name, version in used.items()))
    print("\n| Work | Ours | Against | Theirs | Ratio | Target | Also |\n|---|--:|---|--:|--:|--:|---|")
    with TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for suite in options.suites or SUITES:
            for row in import_module(f"benchmarks.{suite}").run(options):
                print(row.markdown())
                sys.stdout.flush()


if __name__ == "__main__":
    main()
