import threading
from pathlib import Path

import pytest
import torch

from aircraft_torch.utils import plain_rows
from aircraft_torch.utils.threads import map_in_threads


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    assert torch.get_num_threads() == request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [0, 1, 50])
def test_results_keep_their_order(threads, count):
    expected = [-number for number in range(count)]
    assert map_in_threads(lambda number: -number, range(count)) == expected
    assert map_in_threads(lambda number: -number, (number for number in range(count))) == expected


def test_an_error_stops_an_iterator_soon(threads):
    taken = []
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda number: 1 / (number - 5), (taken.append(number) or number for number in range(1000)))
    assert len(taken) <= 6 + 3 * threads


def test_arrow_never_parses_in_the_main_thread(threads, monkeypatch):
    """There each call would leave its block in a reference cycle under Python 3.10."""
    callers = []
    read_csv = plain_rows.csv.read_csv

    def noting_thread(*arguments):
        callers.append(threading.current_thread())
        return read_csv(*arguments)

    monkeypatch.setattr(plain_rows.csv, "read_csv", noting_thread)
    columns = plain_rows.parse_plain(Path("a.csv"), [b"1\n2"], ",", ["x"], ["x"])
    assert columns.numbers("x").tolist() == [[1, 2]]
    assert len(callers) == 1
    assert callers[0] is not threading.main_thread()
