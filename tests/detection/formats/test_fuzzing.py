"""What the fuzzer found, and a quick seeded round of the same game."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.detection.formats.parsers import PARSERS, Bench

FINDINGS = [b"\x0c", b"\x1d", b"\x1e", b"\x1f"]  # lines that are white space to split() but were not blank
PIECES = [b"", b"\n", b",", b'"', b"-", b"nan", b"1e999", b"9" * 30, b"\x00", b"\xff", b"[", b"null", b"#", b" "]


@pytest.fixture(scope="module", params=PARSERS)
def bench(request, tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("fuzzing"), request.param)


def test_findings(bench):
    assert bench.feed(bench.seed) is not None
    for content in FINDINGS:
        assert bench.feed(content) == bench.feed(b"")


@settings(max_examples=40)
@given(st.floats(0, 1), st.integers(0, 8), st.sampled_from(PIECES))
def test_a_damaged_file_gives_the_same_result_or_clear_error_each_time(bench, place, length, piece):
    start = int(place * len(bench.seed))
    content = bench.seed[:start] + piece + bench.seed[start + length :]
    assert bench.feed(content) == bench.feed(content)
