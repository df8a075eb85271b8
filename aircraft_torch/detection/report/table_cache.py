"""Build a table once for several outputs, such as CSV files, plots and a page."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property, partial
from typing import Any

from aircraft_torch.rendering.table import Table


class TableCache:
    """Keeps nothing until `is_on` is set, since the owner of a report may rename its classes or edit a table's rows."""

    def __init__(self) -> None:
        self.is_on = False
        self._tables: dict[Any, Table] = {}

    def get(self, build: partial[Table]) -> Table:
        """The result of a call. Its title and its note may be changed, but its rows are shared with other callers."""
        if not self.is_on:
            return build()
        key = build.func.__name__, build.args, *build.keywords.items()
        if key not in self._tables:
            self._tables[key] = build()
        return copy(self._tables[key])


class HasTableCache:
    """The base of the results whose tables `keep_tables` can keep."""

    @cached_property
    def _table_cache(self) -> TableCache:
        return TableCache()


def keep_tables(results: Iterable[HasTableCache]) -> None:
    """From now on, build each table of these results once. The caller must not rename their classes or edit rows."""
    for result in results:
        result._table_cache.is_on = True
