from aircraft_torch.detection.report.comparison import compare_reports
from aircraft_torch.detection.report.table_cache import keep_tables
from tests.cases import filled, one_image


def test_tables_are_built_once_only_where_that_was_asked_for():
    box = [[0.0, 0, 20, 20]]
    kept, other = (filled([one_image(box, [1.0])], [one_image(box)]).report() for _ in range(2))
    comparison = compare_reports({"kept": kept, "other": other})
    keep_tables([kept, comparison])
    assert kept.tables(["levels"])["levels"].rows is kept.tables(["levels"])["levels"].rows
    assert comparison.tables()["models"].rows is comparison.tables()["models"].rows
    assert other.tables(["levels"])["levels"].rows is not other.tables(["levels"])["levels"].rows
