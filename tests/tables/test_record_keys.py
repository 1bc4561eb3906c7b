"""Inferring kinds, keys and relations from tables."""

import tomllib

import pandas as pd
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError
from tests.support.commands import run
from tests.support.record_datasets import extract_contents, read_tables, write_tables


def test_types_of_edge_become_relations(tmp_path):
    (tmp_path / "nodes_people.csv").write_text("id:ID(Person),age:int\n1,30\n2,40\n")
    (tmp_path / "nodes_films.csv").write_text("id:ID(Film),year:int\n1,1999\n")
    (tmp_path / "edges.csv").write_text(
        ":START_ID(Person),:END_ID(Film),:TYPE\n1,1,ACTED_IN\n2,1,DIRECTED\n1,1,DIRECTED\n"
    )
    edges = {edge[:3] for edge in extract_contents(read_tables(tmp_path))[1]}
    assert edges == {
        ("ACTED_IN", "person:1", "film:1"),
        ("DIRECTED", "person:2", "film:1"),
        ("DIRECTED", "person:1", "film:1"),
    }


def test_init_guesses_kinds_keys_links_and_times(tmp_path, rng):
    write_tables(
        tmp_path,
        drivers={"driverId": range(40), "nationality": ["a", "b"] * 20},
        races={"raceId": range(40), "date": pd.date_range("2020-01-01", periods=40), "time": ["06:00:00"] * 40},
        race_results={
            "resultId": range(80),
            "raceId": [*range(40)] * 2,
            "driverId": [3, 4] * 40,
            "statusId": [1, 2] * 40,
        },
        ratings={"userId": [1, 1, 2], "driverId": [1, 2, 2], "weight": [1, -1, 2], "timestamp": [1_600_000_000] * 3},
    )
    run("init", tmp_path)
    assert tomllib.loads((tmp_path / "graph.toml").read_text()) == {
        "nodes": {
            "driver": {"file": "drivers.csv", "id": "driverId"},
            "race": {"file": "races.csv", "id": "raceId", "time": "date"},
            "race_result": {
                "file": "race_results.csv",
                "id": "resultId",
                "time": "raceId.date",
                "links": {"raceId": "race", "driverId": "driver"},
                "categories": ["statusId"],
            },
        },
        "edges": {
            "ratings": {
                "file": "ratings.csv",
                "source": "user",
                "target": "driver",
                "source_column": "userId",
                "target_column": "driverId",
                "time": "timestamp",
                "ignore": ["weight"],
            }
        },
    }
    assert api.load(tmp_path, tmp_path / "g.db", watcher=QUIET).summary.kinds == {
        "driver": 40,
        "race_result": 80,
        "race": 40,
        "user": 2,
    }
    with pytest.raises(InvalidInputError, match="exists"):
        api.init(tmp_path)


def test_whole_numbers_with_a_decimal_point_name_the_same_nodes_as_keys_do(tmp_path):
    layout = '[nodes.order]\nfile = "orders.csv"\nlinks = { shop = "shop" }\n[nodes.shop]\nfile = "shops.csv"'
    orders, shops = {"id": [1, 2], "shop": [7, 8], "total": [1.5, 2.5]}, {"id": [7.0, 8.0], "size": [3, 4]}
    data = read_tables(write_tables(tmp_path, layout, orders=orders, shops=shops))
    assert sorted(data.ids) == [b"order:1", b"order:2", b"shop:7", b"shop:8"] and len(data.edges.times) == 2


RATINGS = pd.DataFrame({"userId": [1, 1, 2, 3], "movieId": [7, 8, 7, 9], "rating": [4.5, 3, 2, 5], "timestamp": 10**9})


MOVIES = pd.DataFrame({"movieId": [7, 8, 9], "title": ["Up and Away", "Heat (1995)", "Go"], "genres": "Crime|Drama"})


@pytest.mark.parametrize(
    "saved",
    [
        lambda table: table.rename(columns=str.upper).to_csv(index=False),
        lambda table: table.rename(columns=str.lower).to_csv(index=False),
        lambda table: table.to_csv(index=False).replace("\n", ",\n"),
        lambda table: table.to_csv(),
        lambda table: "Weekly report,,\n,,\n" + table.to_csv(index=False),
        lambda table: "# Exported: 2024-05-31\n# Source: shop\n" + table.to_csv(index=False),
    ],
    ids=["upper case", "lower case", "trailing commas", "an index", "a title", "comments"],
)
def test_keys_are_guessed_alike_however_the_tables_were_saved(tmp_path, saved):
    (tmp_path / "ratings.csv").write_text(saved(RATINGS))
    (tmp_path / "movies.csv").write_text(saved(MOVIES))
    pairs = (1, 7), (1, 8), (2, 7), (3, 9)
    assert extract_contents(read_tables(tmp_path))[1] == {
        ("ratings", f"user:{u}", f"movie:{m}", 10**15) for u, m in pairs
    }


def test_a_word_that_ends_in_id_or_names_its_own_table_is_not_a_key(tmp_path):
    write_tables(tmp_path, ratings=RATINGS.assign(id=range(4), unpaid=[5, 5, 5, 0]), movies=MOVIES)
    run("init", tmp_path)
    assert tomllib.loads((tmp_path / "graph.toml").read_text())["nodes"]["rating"]["links"] == {"movieId": "movie"}
    assert "As number: rating, unpaid" in (tmp_path / "graph.toml").read_text()
