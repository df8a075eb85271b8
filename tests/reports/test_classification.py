import pytest

from aircraft_torch import FGVCAircraft, evaluate_triplet_file, evaluate_triplets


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


def test_the_matrix_is_ordered_by_the_hierarchy(real_data):
    report = evaluate_triplet_file(real_data / "triplets" / "variant_test.csv", real_data)
    names, matrix = report.ordered_confusion()
    order = [report.classes.index(name) for name in names]
    for level, groups in (("family", 70), ("manufacturer", 30)):
        assert len(report.annotations.hierarchy.parents("variant", level)[order].unique_consecutive()) == groups
    assert matrix.diag().tolist() == report.accuracy[order].tolist()
