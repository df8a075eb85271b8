"""Coverage-guided fuzzing of one parser. Anything but a result or a clear error is a finding.

pip install atheris; python -m scripts.fuzz PARSER -max_total_time=180
"""

import sys
from pathlib import Path
from tempfile import mkdtemp

import atheris
import msgspec  # noqa: F401  (the libraries load first, so that only our own code is instrumented)
import torch
import yaml  # noqa: F401

with atheris.instrument_imports(include=["aircraft_torch"]):
    from tests.detection.formats.parsers import PARSERS, Bench

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PARSERS:
        sys.exit(f"{__doc__}\nThe parsers are {', '.join(PARSERS)}.")
    torch.set_num_threads(1)
    bench = Bench(Path(mkdtemp()), sys.argv[1])
    corpus = Path(mkdtemp())
    (corpus / "seed").write_bytes(bench.seed)
    atheris.Setup(
        [sys.argv[0], str(corpus), "-timeout=10", "-rss_limit_mb=3000", "-max_len=3000", *sys.argv[2:]], bench.feed
    )
    atheris.Fuzz()
