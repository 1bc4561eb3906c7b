"""A column of times is parsed to the same values as a request's single times."""

from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pytest

from sageserve.errors import InvalidInputError
from sageserve_graph_store import timestamps
from sageserve_tables.readers.headers import parse_headers
from sageserve_tables.readers.profiles import Profile
from sageserve_tables.readers.table import Batch, Table
from sageserve_tables.readers.time_cells import AmbiguousTimeError, TimeReader


def read_times(values, sample_size=None):
    column = pa.array(values)
    reader = TimeReader(Profile(parse_headers(["time"])[0], column[:sample_size]), Table("t.csv", ["time"], list))
    return reader.read_times(Batch(np.arange(len(column)) + 2, [column])).tolist()


@pytest.mark.parametrize(
    "values",
    [
        ["2024-05-31", " 2024-05-31 14:00 ", "1969-12-31T23:59:59.25"],
        ["2024-05-31T14:00:00Z", "2024-05-31T14:00:00+02:00", "2024-05-31 14:00:00-0530", "2024-05-31T14:00:00"],
        ["2024-05-31 14:00:00 UTC", "2024-05-31T14:00:00,5", "2024-05-31T14:00:00.123456789Z", "2024-W22-5"],
        ["1717164000", "1717164000.25"],
        ["1717164000123456789", "1717164000123456499"],
        [1717164000123, 1717164000124],
        [datetime(2024, 5, 31, 14, tzinfo=UTC)],
        [date(2024, 5, 31)],
    ],
)
def test_a_column_agrees_with_the_parser_of_requests(values):
    expected = [timestamps.as_time(value, counted=False) for value in values]
    assert read_times([*values, None]) == [*expected, timestamps.NO_TIME]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["31/5/2024", "1/6/2024 2:05 PM", "2024-06-02"], ["2024-05-31", "2024-06-01T14:05", "2024-06-02"]),
        (["5/31/2024 12:00:09 am", "6-1-2024 12:30pm"], ["2024-05-31T00:00:09", "2024-06-01T12:30"]),
        (["1.6.2024 14:00"], ["2024-06-01T14:00"]),
        (["2024/6/1", "2024.06.02 9:15"], ["2024-06-01", "2024-06-02T09:15"]),
    ],
)
def test_local_dates_have_one_order_of_day_and_month(values, expected):
    assert read_times(values) == list(map(timestamps.as_instant, expected))


@pytest.mark.parametrize("values", [["1/6/2024"], ["31/5/24"], ["31/5/2024", "5/31/2024"], [20240531], [5, 1717164000]])
def test_an_ambiguous_column_is_refused(values):
    with pytest.raises(AmbiguousTimeError, match="Write the times as in"):
        read_times(values)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["2024-05-31", "2024-02-30"], "is not a time such as"),
        (["2024-05-31", "1492-10-12"], "is not between the years 1800 and 2150"),
        (["31/5/2024", "5/31/2024"], "is not a date in the order"),
        (["1717164000", "soon"], "is not a number"),
        ([1717164000, 1717164000123], "is in another unit"),
        ([1717164000, 5], "looks like a counter"),
        ([5, 1717164000], "is not a counter"),
    ],
)
def test_an_invalid_cell_after_the_sample_is_named_with_its_row(values, cause):
    with pytest.raises(InvalidInputError, match=f't.csv, row 3: "{values[1]}" in column "time" {cause}'):
        read_times(values, sample_size=1)
