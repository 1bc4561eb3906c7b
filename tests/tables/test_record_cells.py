"""Reading the cells of tables, and inferring the types of their columns."""

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError
from sageserve_training.encoders import read_raw_inputs
from tests.support.record_datasets import PAYMENTS, create_payments, extract_contents, read_tables, write_tables


@pytest.mark.parametrize(("row_count", "words"), [(1500, ["two"]), (1500, ["two"] * 3), (40, ["two"])])
def test_a_rare_word_among_small_numbers_is_refused_unless_the_column_is_declared(tmp_path, row_count, words):
    table = create_payments(row_count).assign(quantity=[*words, *np.arange(row_count - len(words)) % 5])
    with pytest.raises(InvalidInputError, match=r'row 2: "two" in column "quantity".*under categories'):
        read_tables(write_tables(tmp_path, PAYMENTS, payments=table))
    data = read_tables(write_tables(tmp_path, PAYMENTS + 'categories = ["quantity"]'))
    assert data.schema.kinds[0].columns[-1][:2] == ("quantity", "category")


def test_a_rare_letter_among_small_numbers_is_a_code(tmp_path):
    data = read_tables(
        write_tables(tmp_path, PAYMENTS, payments=create_payments().assign(rank=["D", *np.arange(1499) % 20]))
    )
    assert data.schema.kinds[0].columns[-1][:2] == ("rank", "category")


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
@pytest.mark.parametrize("header", ['id,"unit\nprice",x', '"unit\nprice",x,id', 'Sizes up to 5"\nid,"unit\n\nprice",x'])
def test_a_header_may_hold_a_quoted_line_break(tmp_path, header, line_break):
    (tmp_path / "nodes.csv").write_text(f"{header}\n1,1,1\n2,2,2\n".replace("\n", line_break), newline="")
    data = read_tables(tmp_path)
    assert (data.ids, data.feature_names) == ([b"1", b"2"], ("unit price", "x"))


def test_a_pandas_column_may_have_the_name_of_another_librarys_method():
    frame = pd.DataFrame({"id": [1, 2], "collect": [3, 4], "columns": [5, 6]}, index=["sparse", "dense"])
    assert read_tables(api.Graph.from_tables(frame)).features.tolist() == [[3, 5], [4, 6]]


def test_a_file_as_people_save_it_gives_the_same_graph(tmp_path):
    table = create_payments(60)
    clean = extract_contents(read_tables(write_tables(tmp_path, PAYMENTS, payments=table)))
    forms = [
        table.to_csv(index=False, sep=";", decimal=","),
        "\ufeffPayments of January\r\n\r\n" + table.to_csv(index=False, sep="\t", lineterminator="\r\n\r\n"),
        table.to_csv(na_rep="\\N"),
    ]
    for text in forms:
        (tmp_path / "payments.csv").write_text(text, newline="")
        assert extract_contents(read_tables(tmp_path)) == clean
    assert (
        extract_contents(
            read_tables(
                api.Graph.from_layout(
                    {"nodes": {"payment": {"file": table, "links": {"card": "card", "shop": "shop"}}}}
                )
            )
        )
        == clean
    )


def test_each_type_of_column_is_inferred_from_its_cells(tmp_path, rng):
    count = 60
    columns = {
        "number": ["1.5", "", "NA"] * 20,
        "lap": ["1:26.5", "59", ""] * 20,
        "flag": ["Yes", "no", ""] * 20,
        "category": ["1", "2", "R"] * 20,
        "zip": ["01234", "98765"] * 30,
        "list": ["a|b", "c", "b;c"] * 20,
        "text": [f"some words about film {number}" for number in range(count)],
        "date": ["1985-01-07", ""] * 30,
        "vector": ["[1.5, 2]"] * count,
        "url": [f"https://example.org/{number}" for number in range(count)],
        "name": [f"Name{number}" for number in range(count)],
    }
    summary = api.load(
        write_tables(tmp_path, nodes={"id": range(count), **columns}), tmp_path / "g.db", watcher=QUIET
    ).summary
    with api.StoreClient(tmp_path / "g.db") as client:
        found = client.info().schema.kinds[""].columns
    assert found == {name: name for name in list(columns)[:-2]} | {"lap": "number", "zip": "category"}
    assert summary.columns_left == ["url", "name"]


def test_a_row_may_leave_out_last_cells_only_if_they_are_mostly_blank(tmp_path):
    (tmp_path / "nodes.csv").write_text("id,a,b\n1,1,\n2,2\n3,3,\n4,4,5\n5,5\n")
    assert [values for values, _ in extract_contents(read_tables(tmp_path))[0].values()][1::2] == [
        "{'a': 2.0}",
        "{'a': 4.0, 'b': 5.0}",
    ]
    (tmp_path / "nodes.csv").write_text("id,a,b\n1,1,1\n2,2,2\n3,3\n")
    with pytest.raises(InvalidInputError, match="row 4: it has 2 cells, not 3"):
        read_tables(tmp_path)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [("amount", "#REF!", r'row 101: "#REF!" in column "amount"'), ("id", "Total", 'ends with a row named "Total"')],
)
def test_a_typo_in_a_small_table_is_refused_by_name(tmp_path, column, cell, message):
    table = create_payments(100).astype({column: object})
    table.loc[99, column] = cell
    with pytest.raises(InvalidInputError, match=message):
        read_tables(write_tables(tmp_path, PAYMENTS, payments=table))


def test_no_break_spaces_part_words_as_spaces_do(tmp_path):
    def read_tokens(name, table):
        data = read_tables(write_tables(tmp_path / name, PAYMENTS, payments=table))
        return read_raw_inputs(data, data.schema.kinds[0], np.flatnonzero(data.kinds == 0))[1].values.tolist()

    table = create_payments(100)
    assert read_tokens("odd", table.assign(note=table.note.str.replace(" ", "\xa0"))) == read_tokens("clean", table)
