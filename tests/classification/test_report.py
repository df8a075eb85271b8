import pytest
import torch

from aircraft_torch import FGVCAircraft, evaluate_triplets
from aircraft_torch.classification.report import ClassificationReport
from aircraft_torch.datasets.annotations import Annotations, write_annotations
from aircraft_torch.datasets.hierarchy import Hierarchy
from aircraft_torch.errors import LimitError
from tests.pretend_cuda import PretendCuda, why_unavailable


def test_explanations_by_hand(demo):
    dataset = FGVCAircraft(demo, "test")
    decisions = [1, 1, 2, 8, *dataset.targets[4:-1]]  # for true classes 0, 0, 1, 1; the last image gets none
    report = evaluate_triplets(
        demo, "test", "variant", dataset.names[:-1], [dataset.classes[d] for d in decisions], [1] * 23
    )
    assert report.levels()["accuracy"] == pytest.approx([9.5 / 12, 5.25 / 6, 2.75 / 3])
    assert all(row["low"] < row["accuracy"] < row["high"] for row in report.levels())
    assert report.error_reach()["images"] == [2, 3, 1, 1]
    assert report.worst_classes()["accuracy"] == [0, 0, 0.5]
    assert list(report.confused_pairs()[0].values()) == ["Swept twin/short", "Swept twin/long", 2, 1]
    assert "ynthetic" in str(report)


@pytest.fixture
def report(tmp_path):
    """Random scores for six variants, whose order mixes their families and manufacturers."""
    classes = {"variant": list("abcdef"), "family": list("WXYZ"), "manufacturer": ["M", "N"]}
    hierarchy = Hierarchy(classes, family_of=[3, 0, 1, 3, 2, 0], manufacturer_of=[1, 0, 1, 0])
    splits = {"train": [], "val": [], "test": [(str(image), image % 6) for image in range(63)]}
    write_annotations(tmp_path, hierarchy, splits, {})
    scores = torch.rand(63, 6, generator=torch.Generator().manual_seed(0))
    return ClassificationReport(Annotations(tmp_path), "test", "variant", scores, "variant")


def test_the_matrix_is_ordered_by_the_hierarchy(report):
    names, matrix = report.ordered_confusion()
    assert names == list("cadbfe")
    assert matrix.diag().tolist() == report.accuracy[[2, 0, 3, 1, 5, 4]].tolist()
    assert report.at("family").levels()["level"] == ["variant", "family", "manufacturer"]


def test_the_tables_hold_the_cells_of_the_matrix(report):
    names, matrix = report.ordered_confusion()
    cells = [(names[row], names[column], matrix[row, column].item()) for row, column in matrix.nonzero().tolist()]
    assert [tuple(row.values()) for row in report.confusion_cells()] == cells
    assert report.confused_pairs()["share_of_class"] == matrix.fill_diagonal_(0).flatten().topk(10).values.tolist()


def all_output(report, page):
    report.save_html(page)
    _, ax = report.plot()
    tables = {name: table.to_csv() for name, table in report.tables().items()}
    return str(report), report.to_dict(), tables, ax.images[0].get_array().tolist(), page.read_text().count("<img")


@pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable()))
@pytest.mark.parametrize("level", ["variant", "family"])
def test_cuda_scores_give_the_same_report(level, demo, tmp_path):
    scores = torch.rand(24, 12, generator=torch.Generator().manual_seed(0))
    on_cpu = ClassificationReport(Annotations(demo), "test", level, scores, "variant")
    expected = all_output(on_cpu, tmp_path / "cpu.html")
    with PretendCuda():
        report = ClassificationReport(Annotations(demo), "test", level, scores.to("cuda"), "variant")
        assert all_output(report, tmp_path / "cuda.html") == expected
        assert str(report.at("manufacturer")) == str(on_cpu.at("manufacturer"))


def test_with_very_many_classes_only_the_matrix_is_refused(tmp_path):
    classes = {"variant": [f"v{index}" for index in range(100_000)], "family": ["f"], "manufacturer": ["m"]}
    splits = {
        "train": [(f"t{index}", index) for index in range(100_000)],
        "val": [],
        "test": [("a", 0), ("b", 99_999)],
    }
    write_annotations(tmp_path, Hierarchy(classes, [0] * 100_000, [0]), splits, {})
    report = evaluate_triplets(tmp_path, "test", "variant", ["a", "b"], ["v0", "v5"], [1, 1])
    assert report.mean_class_accuracy == 0.5
    assert list(report.confused_pairs()[0].values()) == ["v99999", "v5", 1, 1]
    with pytest.raises(LimitError, match="100,000 classes"):
        report.ordered_confusion()
