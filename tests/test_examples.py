import re

from aircraft_torch.datasets.demo import draw_demo_dataset
from tests.conftest import REPOSITORY, run_python

EXAMPLES = REPOSITORY / "examples"


def test_the_demo_learns(tmp_path):
    printed = run_python(EXAMPLES / "train_resnet.py", cwd=tmp_path, timeout=900)
    assert float(re.match(r"Mean variant accuracy on the synthetic test split is ([\d.]+)%", printed)[1]) >= 80


def test_train_plain(tmp_path):
    printed = run_python(EXAMPLES / "train_plain.py", "--root", draw_demo_dataset(tmp_path, 3), "--epochs", 1)
    assert len(re.findall(r"accuracy on the synthetic test split: [\d.]+%", printed)) == 3


def test_train_detector_sees_large_aircraft_first(tmp_path):
    printed = run_python(
        EXAMPLES / "train_detector.py", "--epochs", 3, "--images", 320, "--report", tmp_path / "page.html"
    )
    smallest, large = (
        float(re.search(rf"^{level} .* ([\d.]+)$", printed, re.MULTILINE)[1]) for level in ("0_16", "256_1024")
    )
    assert smallest + 0.3 < large
    assert "data:image/jpeg" in (tmp_path / "page.html").read_text()
