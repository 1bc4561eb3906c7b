"""Files as people save them give the same graph as a clean one, or a message that names the cause."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from sageserve.errors import InvalidInputError
from sageserve_tables.dataset import TEST, TRAIN, UNUSED, VAL
from sageserve_tables.dataset_builder import build_from_staged
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import text_files
from sageserve_tables.sources.dense import DenseSource
from sageserve_tables.staging import StagedGraph
from tests.support.commands import write_files

NODES = "id,label,split,age,score\n007,cat,train,31,0.5\n7,dog,val,4,-1.25\nNA,cat,test,0,1000\né x,,train,12,0.125\n"
EDGES = "source,target\n007,7\n7,NA\n"
IDS, FEATURES = ["007", "7", "NA", "é x"], [[31, 0.5], [4, -1.25], [0, 1000], [12, 0.125]]
LINKS = {("007", "7"), ("7", "NA")}


def read_dense(data=None, **options):
    with StagedGraph(DataOptions(data, typed=False, **options)) as staged:
        staged.read()
        return build_from_staged(staged), staged.summary


def list_links(data):
    named = [tuple(data.ids[end].decode() for end in edge) for edge in data.edges.endpoints]
    return set(named) if data.directed else {tuple(sorted(edge)) for edge in named}


def list_labels(data):
    names, known, values = data.node_labels
    if data.node_labels.multi_label:
        return [[name for name, flag in zip(names, row) if flag] if ok else None for ok, row in zip(known, values)]
    return [names[value] if ok else None for ok, value in zip(known, values)]


def assert_is_the_clean_graph(data, names=("age", "score")):
    assert [node.decode() for node in data.ids] == IDS
    assert (data.features.tolist(), data.feature_names) == (FEATURES, names)
    assert (list_links(data), list_labels(data)) == (LINKS, ["cat", "dog", "cat", None])
    assert data.split.tolist() == [TRAIN, VAL, TEST, TRAIN]


def map_lines(change):
    return lambda text: "".join(change(line, number) + "\n" for number, line in enumerate(text.splitlines()))


SAVED_AS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "Excel's sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "all quoted": map_lines(lambda line, _: ",".join(f'"{cell}"' for cell in line.split(","))),
    "a true minus sign": lambda text: text.replace("-", "\N{MINUS SIGN}"),
    "capitals": map_lines(lambda line, number: line if number else line.upper()),
    "title": lambda text: "Source id and target export, March\n\n" + text,
    "padded title": lambda text: "Report" + "," * text.split("\n")[0].count(",") + "\n" + text,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n") + "  \n,,\n",
    "rows of commas": map_lines(lambda line, _: line + "\n" + "," * line.count(",")),
    "comments": lambda text: "# made by a script\n" + text + "# the end\n",
    "pandas index": map_lines(lambda line, number: f"{number - 1 if number else ''},{line}"),
    "pandas index read back": map_lines(lambda line, number: f"{number or 'Unnamed: 0'},{line}"),
    "trailing commas": map_lines(lambda line, _: line + ","),
    "a text column": map_lines(lambda line, number: line + (',"one,\ntwo"' if number else ",note")),
    "another id column": map_lines(lambda line, number: f"{line},{number or 'account_id'}"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_however_it_was_saved(tmp_path, way):
    assert_is_the_clean_graph(
        read_dense(write_files(tmp_path, nodes_csv=SAVED_AS[way](NODES), edges_csv=SAVED_AS[way](EDGES)))[0]
    )


@pytest.mark.parametrize(
    "edges",
    [
        "007,7\n7,NA\n",
        "007 7\n  7   NA\n",
        "# Nodes: 4 Edges: 2\n# FromNodeId\tToNodeId\n007\t7\n7\tNA\n",
        "# a list\n007\t7\t1700000000\n7\tNA\t1700000001\n",
        "Source,Target,Type,Id\n007,7,Undirected,0\n7,NA,Undirected,1\n",
        ":START_ID,:END_ID,:TYPE\n007,7,KNOWS\n7,NA,KNOWS\n",
        "~id,~from,~to,~label\n1,007,7,knows\n2,7,NA,knows\n",
        "target,source\n7,007\nNA,7\n007,7\n7,7\n",
    ],
)
def test_the_usual_edge_lists(tmp_path, edges):
    data, _ = read_dense(write_files(tmp_path, nodes_csv=NODES, edges_txt=edges))
    assert_is_the_clean_graph(data)
    assert data.edges.explicit_weights is None


@pytest.mark.parametrize(
    "header", ["name:ID,:LABEL,split,age:int,score:float", "~id,~label,split:String,age:Int,score:Double"]
)
def test_neo4j_and_neptune_node_headers(tmp_path, header):
    assert_is_the_clean_graph(
        read_dense(write_files(tmp_path, nodes_csv=header + NODES[NODES.index("\n") :], edges_csv=EDGES))[0]
    )


def create_node_columns(**features):
    return {"id": IDS, "label": ["cat", "dog", "cat", None], "split": ["train", "val", "test", "train"], **features}


def test_parquet_json_lines_and_gzip(tmp_path):
    columns = create_node_columns(age=[31, 4, 0, 12], score=[0.5, -1.25, 1000, 0.125])
    lines = "".join(json.dumps(dict(zip(columns, row))) + "\n" for row in zip(*columns.values()))
    directory = write_files(
        tmp_path / "a", nodes_jsonl_gz=gzip.compress(lines.encode()), edges_csv_gz=gzip.compress(EDGES.encode())
    )
    assert_is_the_clean_graph(read_dense(directory)[0])
    directory = write_files(
        tmp_path / "b", edges_jsonl='{"source": "007", "target": 7}\n{"source": 7, "target": "NA"}\n'
    )
    pq.write_table(pa.table(columns | {"__index_level_0__": [9, 8, 7, 6]}), directory / "nodes.parquet")
    assert_is_the_clean_graph(read_dense(directory)[0])


def test_features_as_a_list_column_or_a_npy_file(tmp_path):
    directory = write_files(tmp_path / "a", edges_csv=EDGES)
    pq.write_table(pa.table(create_node_columns(features=FEATURES)), directory / "nodes.parquet")
    assert_is_the_clean_graph(read_dense(directory)[0], names=())
    rows = [",".join(line.split(",")[:3]) for line in NODES.splitlines()]
    for spell in (json.dumps, lambda row: str(np.array(row))):
        nodes = "".join(f'{row},"{cell}"\n' for row, cell in zip(rows, ["features", *map(spell, FEATURES)]))
        assert_is_the_clean_graph(
            read_dense(write_files(tmp_path / "b", nodes_csv=nodes, edges_csv=EDGES))[0], names=()
        )
    directory = write_files(tmp_path / "c", nodes_csv="\n".join(rows), edges_csv=EDGES)
    np.save(directory / "features.npy", FEATURES)
    assert_is_the_clean_graph(read_dense(directory)[0], names=())
    np.save(directory / "features.npy", FEATURES * 2)
    with pytest.raises(InvalidInputError, match="has 8 rows"):
        read_dense(directory)


def test_options_name_the_columns_and_globs_gather_parts(tmp_path):
    write_files(
        tmp_path,
        a1_csv="key,kind,fold,age,zip,score\n007,cat,train,31,1,0.5\n7,dog,val,4,2,-1.25\n",
        a2_csv="score,key,kind,fold,zip,age\n1000,NA,cat,test,3,0\n0.125,é x,,train,4,12\n",
        b_csv="payer,payee,amount\n007,7,2.5\n7,NA,\n",
    )
    columns = {"id_column": "KEY", "label_column": "kind", "split_column": "fold", "feature_columns": "age,sc*"}
    ends = {"source_column": "payer", "target_column": "payee", "weight_column": "amount"}
    data, summary = read_dense(nodes=(f"{tmp_path}/a*.csv",), edges=(f"{tmp_path}/b.csv",), **columns, **ends)
    assert_is_the_clean_graph(data)
    assert (sorted(data.edges.explicit_weights), summary.columns_left) == ([1, 2.5], ["zip"])


def test_large_and_date_like_ids_stay_text(tmp_path):
    lines = '{"id": 9007199254740993, "x": 1}\n{"id": 9007199254740992, "x": 2.5}\n'
    assert read_dense(write_files(tmp_path / "a", nodes_jsonl=lines))[0].ids == [
        b"9007199254740993",
        b"9007199254740992",
    ]
    lines = '{"id": "2020-01-02T03:04:05Z", "x": 1}\n{"id": "2021-01-02T03:04:05Z", "x": 2}\n'
    assert read_dense(write_files(tmp_path / "b", nodes_jsonl=lines))[0].ids[0] == b"2020-01-02T03:04:05Z"


@pytest.mark.parametrize(
    "files",
    [
        {
            "nodes_user_csv": "id,age\n42,31\n",
            "nodes_item_csv": "id,price,age\n42,9.5,2\n",
            "edges_csv": "user_id,item_id\n42,42\n",
        },
        {
            "nodes_user_csv": "user_id,age\n42,31\n",
            "nodes_item_csv": "itemId,price,age\n42,9.5,2\n",
            "edges_user_item_csv": "42,42\n",
        },
        {
            "nodes_user_csv": "id,age\n42,31\n",
            "nodes_item_csv": "id,price,age\n42,9.5,2\n",
            "edges_csv": "source,target\nuser:42,item:42\n",
        },
        {
            "nodes1_csv": "id:ID(User),age:int\n42,31\n",
            "nodes2_csv": "id:ID(Item),price:float,age:int\n42,9.5,2\n",
            "edges_csv": ":START_ID(User),:END_ID(Item)\n42,42\n",
        },
    ],
)
def test_kinds_of_node_never_merge_and_each_has_its_own_features(tmp_path, files):
    source = DenseSource(DataOptions(write_files(tmp_path, **files)))
    source.match_features(3, ("item:price", "item:age", "user:age"), ("item", "user"), "the stored graph")
    with StagedGraph(source) as staged:
        staged.read()
        data = build_from_staged(staged)
    assert data.feature_names == ("item:price", "item:age", "user:age")
    assert dict(zip(data.ids, data.features.tolist())) == {b"user:42": [0, 0, 31], b"item:42": [9.5, 2, 0]}
    assert list_links(data) == {("item:42", "user:42")}


def test_several_labels_for_a_node(tmp_path):
    expected = [["a", "b"], ["b"], [], None]
    assert (
        list_labels(read_dense(write_files(tmp_path / "a", nodes_csv="id,x,labels\n1,0,a;b\n2,0,b\n3,0,[]\n4,0,\n"))[0])
        == expected
    )
    data, _ = read_dense(
        write_files(tmp_path / "b", nodes_csv="id,x,a,b\n1,0,1,1\n2,0,0,1\n3,0,0,0\n4,0,,\n"), label_column="a,b"
    )
    assert (list_labels(data), data.feature_names) == (expected, ("x",))


def test_a_late_node_with_two_labels_makes_the_data_multi_label(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 256)
    nodes = "id,x,label\n" + "".join(f'{index},0,"a, b"\n' for index in range(300)) + 'z,0,"a, b;c"\n'
    assert list_labels(read_dense(write_files(tmp_path, nodes_csv=nodes))[0])[-2:] == [["a, b"], ["a, b", "c"]]


def test_linqs(tmp_path):
    directory = write_files(tmp_path, g_content="p1\t0\t1\tAI\n35\t1\t1\tML\n", g_cites="p1\t35\n35\t35\n35\tgone\n")
    data, summary = read_dense(directory / "g.content", drop_dangling=True)
    assert (data.features.tolist(), list_labels(data), list_links(data)) == (
        [[0, 1], [1, 1]],
        ["AI", "ML"],
        {("35", "p1")},
    )
    assert (summary.self_loops, summary.dangling_edges) == (1, 1)


def test_npz_with_pyg_names_or_csr_arrays(tmp_path):
    x, masks = (
        np.array([[1, 0], [0, 2], [3, 0]]),
        {"train_mask": [True, False, False], "test_mask": [False, False, True]},
    )
    np.savez(tmp_path / "pyg.npz", x=x, edge_index=[[0, 1, 1], [1, 0, 2]], y=[1, -1, 0], **masks)
    data, _ = read_dense(tmp_path / "pyg.npz")
    assert (list_labels(data), data.split.tolist()) == (["1", None, "0"], [TRAIN, UNUSED, TEST])
    matrices = {"attr": scipy.sparse.csr_array(x), "adj": scipy.sparse.csr_array([[0, 1, 0], [1, 0, 1], [0, 0, 0]])}
    parts = {
        f"{name}_{part}": getattr(m, part)
        for name, m in matrices.items()
        for part in ("data", "indices", "indptr", "shape")
    }
    np.savez(tmp_path / "csr.npz", **parts, labels=[0, 1, 1], class_names=["a", "b"], metadata=np.array({"pickled": 1}))
    other, _ = read_dense(tmp_path / "csr.npz")
    assert list_labels(other) == ["a", "b", "b"]
    assert other.features.tolist() == data.features.tolist() == x.tolist()
    assert list_links(other) == list_links(data) == {("0", "1"), ("1", "2")}


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "g.npz", x=np.array([[{}]]), edge_index=[[0], [0]])
    with pytest.raises(InvalidInputError, match="plain arrays"):
        read_dense(tmp_path / "g.npz")


def test_the_papers_own_files(tmp_path):
    nodes = [{"id": "a", "val": False, "test": False}, {"id": "b", "val": True, "test": False}, {"id": "c"}]
    content = {
        "G": {"directed": False, "nodes": nodes, "links": [{"source": 0, "target": 2}]},
        "id_map": {"a": 2, "b": 0, "c": 1},
        "class_map": {"a": [1, 0, 1], "b": [0, 0, 0], "c": [0, 1, 0]},
    }
    for name, value in content.items():
        (tmp_path / f"ppi-{name}.json").write_text(json.dumps(value))
    np.save(tmp_path / "ppi-feats.npy", [[10.0], [20.0], [30.0]])
    data, _ = read_dense(tmp_path)
    assert (data.features.tolist(), list_links(data)) == ([[30], [10], [20]], {("a", "c")})
    assert (list_labels(data), data.split.tolist()) == ([["0", "2"], [], ["1"]], [TRAIN, VAL, UNUSED])


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        ("T\n\nid,x\na,1\n\nb,\n", "a,b", r'nodes.csv, row 6: feature "x" is empty.*`fill_blanks`'),
        ("id,x\na,1\nb,2\nc,lots\n", "a,b", r'nodes.csv, row 4: "lots" in column "x" is not a plain number'),
        ("id,x\na,$5\nb,€6\n", "a,b", r'row 3: "€6" in column "x" is not in "\$"'),
        ("id,x\na,5%\nb,6%\n", "a,b", 'row 2: "5%" in column "x"'),
        ('id,x\na,"1,5"\nb,"2,5"\n', "a,b", r'row 2: "1,5"'),
        ("id\tx\na\t1,234\nb\t2\n", "a,b", "row 2.*decimal comma or a thousands separator"),
        ("id;x\na;1,5\nb;1.234\nc;2,5\n", "a,b", "row 3.*both a comma and a point"),
        ("id,x\na,1\nb,1e39\n", "a,b", "row 3.*infinite"),
        ("id,x\na,1\n# note\nb,2,3\n", "a,b", "nodes.csv, row 4: it has 3 cells, not 2"),
        ("id,x\na\nb,2\nc,3\n", "b,c", "nodes.csv, row 2: it has 1 cells, not 2"),
        ("id,x\na,1\n  \nb,2\na,3\n", "a,b", r'row 5: the id "a" has other values in .*row 2'),
        ("id,x\na,1\nb,2.5\nTotal,3.5\n", "a,b", "row 4: this is a row of totals"),
        ("id,x\na,1\n,2\n", "a,a", "row 3: an id is empty"),
        ("id,x,split\na,1,trian\n", "a,a", r'row 2: the split is "trian"'),
        ("id,x,X\na,1,2\n", "a,a", 'two columns named "x"'),
        ("name,x\na,1\n", "a,a", "`id_column`"),
        ("id,note\na,hello\n", "a,a", "no node features"),
        ("id,x\n", "a,a", "has no rows"),
        ("id,x\né,1\n".encode("cp1252"), "a,a", "not UTF-8"),
        ("id,x\na,1\n".encode("utf-16"), "a,a", "not UTF-8"),
        ("id,x\na,1\nb,2\n", "source,target\na,b\nb,c\n", r'edges.csv, row 3: the edge names "c".*`drop_dangling`'),
        ("id,x\na,1\nb,2\n", "a b\nb\n", "edges.csv, row 2: it has 1 cells"),
        ("id,x\na,1\nb,2\n", "source,target,weight\na,b,0\n", "row 2: the weight is 0"),
        ("id,x\na,1\nb,2\n", "source,target,weight\na,b,1\nb,a,2\n", "row 3.*different weights.*`directed`"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(tmp_path, nodes, edges, message):
    with pytest.raises(InvalidInputError, match=message):
        read_dense(write_files(tmp_path, nodes_csv=nodes, edges_csv=edges))


def test_what_was_filled_and_dropped_is_counted(tmp_path):
    nodes, edges = "id,x,y\na,1,\nb,NA,2\na,1,\n", "source,target\na,b\nb,a\na,a\na,z\n"
    data, summary = read_dense(
        write_files(tmp_path, nodes_csv=nodes, edges_csv=edges), fill_blanks=-1, drop_dangling=True
    )
    assert data.features.tolist() == [[1, -1], [-1, 2]]
    counts = (
        summary.blanks_filled,
        summary.repeated_nodes,
        summary.repeated_edges,
        summary.self_loops,
        summary.dangling_edges,
    )
    assert counts == (3, 1, 1, 1, 1)


def test_rows_are_counted_right_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 256)
    rows = [f"n{index},{index}" if index % 7 else "# skipped" for index in range(2, 400)]
    assert len(read_dense(write_files(tmp_path, nodes_csv="\n".join(["id,x", *rows])))[0].ids) == 341
    with pytest.raises(InvalidInputError, match="row 400:"):
        read_dense(write_files(tmp_path, nodes_csv="\n".join(["id,x", *rows, "last,oops"])))
    late = [f"n{index},1,{'' if index < 390 else 2}" for index in range(400)]
    assert read_dense(write_files(tmp_path, nodes_csv="\n".join(["id,p,late", *late])), fill_blanks=0)[
        0
    ].feature_names == (
        "p",
        "late",
    )
