"""Files that a lenient parser would silently misread, and valid files that a strict one would refuse."""

import gzip
import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sageserve.errors import InvalidInputError
from sageserve_tables.dataset import TEST, TRAIN
from sageserve_tables.readers import table_files, text_files
from tests.support.commands import write_files
from tests.tables.test_reading_files import list_labels, list_links, read_dense

FAULTS = Path(__file__).parents[1] / "fixtures/faults"


@pytest.mark.parametrize("name", ["open-quote", "paired-quotes"])
def test_a_stray_quote_is_named_and_swallows_no_rows(name):
    with pytest.raises(InvalidInputError, match=r"row 2: a cell starts with a quote"):
        read_dense(FAULTS / name)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("closing", ["plain", 'twelve"', '12" single', '"a, b"'])
def test_a_stray_quote_far_down_a_file_however_it_comes_to_close(tmp_path, monkeypatch, ending, closing):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 512)
    for opens, closes in (500, 503), (500, 900), (998, 999):
        titles = {opens: '"Night Train', closes: closing}
        rows = ["id,x,title", *(f"n{row},1,{titles.get(row, 'plain')}" for row in range(1000))]
        with pytest.raises(InvalidInputError, match=f"row {opens + 2}: .*quote"):
            read_dense(write_files(tmp_path, nodes_csv=ending.join(rows)))


def test_quotes_that_are_meant_are_read(tmp_path):
    nodes = 'id,x,title\na,1,"one, two\n\nthree"\nb,2,12" single\nc,3,"""Night"" Train"\n'
    assert read_dense(write_files(tmp_path, nodes_csv=nodes))[0].ids == [b"a", b"b", b"c"]


@pytest.mark.parametrize("directory", ["export[1]", "all*", "what?", "version=3"])
def test_a_directory_name_is_neither_a_pattern_nor_a_column(tmp_path, directory):
    shutil.copytree(FAULTS / "version=3", tmp_path / directory)
    for decoy in "export1", "all the rest", "whatx":
        write_files(tmp_path / decoy, nodes_jsonl='{"id": "decoy", "x": 0, "version": 0}\n')
    for data, _ in read_dense(tmp_path / directory), read_dense(nodes=(str(tmp_path / directory / "nodes.jsonl"),)):
        assert data.features.tolist() == [[1, 10], [2, 20]]


def test_a_table_in_nested_parts_is_read_whole_with_its_partition_columns(tmp_path):
    assert list_links(read_dense(FAULTS / "partitioned")[0]) == {("a", "b")}
    for split, node in ("test", "a"), ("train", "b"):
        write_files(tmp_path / f"nodes.user.csv/split={split}/", part_csv=f"id,x\n{node},1\n")
    (tmp_path / "nodes.user.csv/_SUCCESS").touch()
    data, _ = read_dense(tmp_path)
    assert (data.ids, data.split.tolist()) == ([b"user:a", b"user:b"], [TEST, TRAIN])
    write_files(tmp_path / "edges/day=1", part0="user:a,user:b\n")
    with pytest.raises(InvalidInputError, match="part0 may be part of a table"):
        read_dense(tmp_path)


def test_networkx_ends_are_ids_or_positions_as_its_version_wrote_them(tmp_path):
    expected = {("2", "3"), ("0", "3"), ("0", "1")}
    assert list_links(read_dense(FAULTS / "networkx")[0]) == expected
    path = Path(shutil.copytree(FAULTS / "networkx", tmp_path / "g")) / "g-G.json"

    def add_links(*pairs):
        nodes = [{"id": node} for node in (2, 3, 0, 1)]
        path.write_text(json.dumps({"nodes": nodes, "links": [{"source": a, "target": b} for a, b in pairs]}))
        return list_links(read_dense(path.parent)[0])

    assert add_links((2, 3), (3, 0), (0, 1)) == add_links((0, 1), (1, 2), (2, 3)) == expected
    with pytest.raises(InvalidInputError, match="could be ids, or positions"):
        add_links((0, 1))


def test_an_id_that_starts_with_a_hash_is_no_comment(tmp_path):
    expected = {("#ml", "post"), ("#ai", "post")}
    assert list_links(read_dense(FAULTS / "hash-ids")[0]) == expected
    nodes = (FAULTS / "hash-ids/nodes.csv").read_text()
    for edges in (
        "#ai post\n#ml post\n",
        "# tags\n#made by a script\n#ai post\n# end\npost #ml\n",
        "#ai,post\npost,#ml\n",
    ):
        assert list_links(read_dense(write_files(tmp_path, nodes_csv=nodes, edges_txt=edges))[0]) == expected


def test_camel_case_headers():
    data, summary = read_dense(FAULTS / "camel-header")
    assert (list_links(data), summary.columns_left) == ({("1", "2"), ("2", "3")}, ["value"])


def test_a_databases_flags_and_nulls(tmp_path):
    assert read_dense(FAULTS / "postgres", fill_blanks=-1)[0].features.tolist() == [[1, 1], [0, -1], [1, 3]]
    with pytest.raises(InvalidInputError, match='row 3: feature "x" is empty'):
        read_dense(FAULTS / "postgres")
    data, _ = read_dense(write_files(tmp_path, nodes_csv="id,sex,x,label\na,f,1,\\N\nb,m,2,u\nc,f,3,v\n"))
    assert (data.feature_names, list_labels(data)) == (("x",), [None, "u", "v"])


def test_very_long_lines(tmp_path):
    values = " ".join(["0.125"] * 40_000)
    assert read_dense(write_files(tmp_path, nodes_csv=f"id,v\na,[{values}]\n"))[0].features.shape == (1, 40_000)
    with pytest.raises(InvalidInputError, match="a row is longer than"):
        read_dense(write_files(tmp_path, nodes_csv=f"id,x,note\na,1,b\nb,2,{'x' * 9_000_000}\n"))


def test_parquet_uuids_and_tensors(tmp_path):
    ids, features = [uuid.UUID(int=number << 100) for number in (1, 2)], np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    column = pa.array([value.bytes for value in ids], pa.uuid())
    pq.write_table(
        pa.table({"id": column, "x": pa.FixedShapeTensorArray.from_numpy_ndarray(features)}), tmp_path / "nodes.parquet"
    )
    data, _ = read_dense(write_files(tmp_path, edges_csv=f"{ids[0]},{ids[1]}\n"))
    assert (list_links(data), data.features.tolist()) == ({tuple(map(str, ids))}, features.reshape(2, 4).tolist())
    pq.write_table(pa.table({"id": [b"\xff\xfe"], "x": [1]}), tmp_path / "nodes.parquet")
    with pytest.raises(InvalidInputError, match="not UTF-8"):
        read_dense(tmp_path)


def test_json_ids_past_64_bits(tmp_path):
    ids = [2**64 + 1, 2**64 + 2, 2**130, 7]
    nodes = "".join(json.dumps({"id": node, "x": 1e-7}) + "\n" for node in ids)
    data, _ = read_dense(
        write_files(tmp_path, nodes_jsonl=nodes, edges_jsonl=json.dumps({"source": ids[0], "target": 7.0}))
    )
    assert (data.ids, list_links(data)) == ([b"%d" % node for node in ids], {(str(ids[0]), "7")})
    assert (data.features == np.float32(1e-7)).all()


def test_a_zipped_parquet_file_is_read_and_one_that_only_inflates_is_refused(tmp_path, monkeypatch):
    pq.write_table(pa.table({"id": ["a"], "x": [1]}), plain := tmp_path / "plain")
    assert read_dense(write_files(tmp_path / "a", nodes_parquet_gz=gzip.compress(plain.read_bytes())))[0].ids == [b"a"]
    monkeypatch.setattr(table_files, "_MIN_DECOMPRESSION_LIMIT_BYTES", 10**6)
    for start, words in (b"", "does not hold a Parquet file"), (b"PAR1", "unzips to more than"):
        with pytest.raises(InvalidInputError, match=words):
            read_dense(write_files(tmp_path / "b", nodes_parquet_gz=gzip.compress(start + bytes(2 * 10**7))))
