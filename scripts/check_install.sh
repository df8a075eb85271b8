#!/usr/bin/env bash
# Installs the committed tree as users do, each time in a new environment, and runs it from outside the checkout.
set -euo pipefail
repository="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME="$work/cache"

train_and_score() {
    env/bin/aircraft-torch train --out "$1" --trainer.max_epochs 1 > trained.txt
    env/bin/aircraft-torch score "$1/predictions.csv" --root cache/aircraft_torch/demo-1 > scored.txt
    test "$(head -n 1 trained.txt)" = "$(head -n 1 scored.txt)"
    echo "ok, $1: $(head -n 1 scored.txt)"
    rm -r env
}

git clone --quiet "$repository" source
"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
wheel="$(ls dist/*.whl)"
env/bin/pip install --quiet "$wheel"
env/bin/python - <<'PYTHON'
import importlib.util
import torch
from aircraft_torch import FGVCAircraft, MeanClassAccuracy, PixelLevelMAP
from aircraft_torch.datasets.demo import draw_demo_dataset

assert not any(map(importlib.util.find_spec, ["lightning", "timm", "matplotlib"]))
_, target = FGVCAircraft(draw_demo_dataset("drawn", 1), target_keys="all", size=64, cache="pixels")[0]
assert MeanClassAccuracy(12)(target["labels"], target["labels"]) == 1
assert PixelLevelMAP()([target | {"scores": torch.ones(1)}], [target])["map"] == 1
print("ok, the core alone")
PYTHON
env/bin/pip install --quiet "$wheel[train]"
train_and_score wheel

"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "aircraft_torch[train] @ git+file://localhost$repository"
train_and_score git
