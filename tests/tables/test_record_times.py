"""Reading the times of rows and edges."""

import pandas as pd
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve_client import Nodes
from tests.support.commands import run
from tests.support.record_datasets import FAULTS, PAYMENTS, create_payments, extract_contents, read_tables, write_tables

INSTANTS = pd.to_datetime(["2024-03-01 10:00:00", "2024-03-02 11:30:15", "2024-03-13 23:59:59"]).as_unit("ns")


def create_timed_edges(times):
    return api.Graph.from_tables(None, {"source": ["a", "b", "c"], "target": ["b", "c", "d"], "timestamp": times})


@pytest.mark.parametrize(
    "times",
    [
        INSTANTS.astype("int64") // 10**9,
        (INSTANTS.astype("int64") // 10**6).astype(str),
        INSTANTS.astype("int64"),
        INSTANTS.astype("int64") / 1e9,
        INSTANTS.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        ["2024-03-01T12:00:00+02:00", "2024-03-02 11:30:15Z", "2024-03-13 23:59:59"],
        ["01/03/2024 10:00", "02/03/2024 11:30:15", "13/03/2024 23:59:59"],
        ["3/1/2024 10:00 AM", "3/2/2024 11:30:15 AM", "3/13/2024 11:59:59 PM"],
    ],
)
def test_the_same_instants_in_any_form_give_one_graph(times):
    assert extract_contents(read_tables(create_timed_edges(list(times)))) == extract_contents(
        read_tables(create_timed_edges(INSTANTS))
    )


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["01/03/2024", "02/03/2024", "03/03/2024"], "the day or the month first"),
        (["1/3/24", "2/3/24", "13/3/24"], "year is not clear"),
        ([1_709_287_200, 1_709_287_200_000, 1_709_287_201], "unit is not clear"),
        ([50_000_000_000] * 3, "unit is not clear"),
        ([20240301, 20240302, 20240313], "dates or counters"),
        ([202405311400, 202406010930, 202406010931], "dates or epoch numbers"),
        (["2024053114", "2024060109", "2024060110"], "dates or epoch numbers"),
        ([240531140000, 240601093000, 240601093001], "dates or epoch numbers"),
        ([20240531140000] * 3, "unit is not clear"),
        (["1 mars 2024"] * 3, "is not a time such as"),
        (["01-Mar-24"] * 3, "year is not clear"),
        (["30 February 2024"] * 3, "is not a date"),
        (["398", "798", "1,198"], "decimal marks or thousands separators"),
        (["1,709,287,200"] * 3, "is not a time such as"),
        (["1\xa0709\xa0287\xa0200"] * 3, "is not a time such as"),
    ],
)
def test_an_ambiguous_time_is_refused_by_its_column(times, cause):
    with pytest.raises(InvalidInputError, match=f'"timestamp".* {cause}'):
        read_tables(create_timed_edges(times))


def test_a_date_written_as_digits_is_refused_in_a_file_and_in_a_request(tmp_path):
    with pytest.raises(InvalidInputError, match="202405311400, which could be dates"):
        read_tables(FAULTS / "compact-timestamps")
    # Each is an epoch number that spells a date by chance: in 1976, and in 2024.
    table = {"id": [1, 2], "time": [1_701_010_100] * 2, "born": [202405311400, 315532800000]}
    api.load(api.Graph.from_layout({"nodes": {"user": {"file": table, "dates": ["born"]}}}), tmp_path / "g.db")
    with api.StoreClient(tmp_path / "g.db") as client:
        client.update(Nodes("user:3", {"time": 1_701_010_100}))
        for row in {"time": "202405311400"}, {"time": 2024053114}, {"born": 19850107}:
            with pytest.raises(InvalidInputError, match="could be a date or an epoch number"):
                client.update(Nodes("user:3", row))


def test_times_cannot_be_added_to_a_dense_graph(tmp_path):
    (tmp_path / "nodes.csv").write_text("id,x,when\na,1,1\nb,2,2\n")
    run("load", tmp_path, "--store", tmp_path / "g.sqlite")
    with pytest.raises(InvalidInputError, match="The stored graph is plain"):
        run("load", tmp_path, "--store", tmp_path / "g.sqlite", "--time-column", "when")


def test_a_spreadsheets_dates_and_errors_are_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="could be a spreadsheet's dates"):
        read_tables(
            write_tables(tmp_path / "dates", PAYMENTS, payments=create_payments(9).assign(timestamp=None, date=45_443))
        )
    with pytest.raises(InvalidInputError, match='row 2: "#DIV/0!" in column "items"'):
        read_tables(write_tables(tmp_path, PAYMENTS, payments=create_payments(60).assign(items=["#DIV/0!", *[2] * 59])))
