"""Tables, dumps and exports in a real S3-compatible server."""

import gc
import gzip
import io
import json
import signal
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError, SageServeError, UnavailableError
from sageserve_kernels.atomic_files import upload_files, write_atomically
from sageserve_kernels.locations import ObjectUrl, parse_location
from sageserve_model_store.versions import ModelStore
from tests.support.commands import run, run_json, write_files
from tests.support.record_datasets import extract_contents, read_tables, write_tables
from tests.support.samples import create_random_model
from tests.support.seaweedfs import ACCESS_KEY, REGION, SECRET_KEY

LAYOUT = """
[nodes.user]
file = "{users}"
[edges.buys]
file = "{buys}"
source = "user"
target = "item"
where = "day <> 'c'"
"""


@pytest.fixture
def url(s3):
    return s3.create_url().format


@pytest.fixture
def shop(tmp_path, url):
    """A directory of tables, which is also at `url("shop")`."""
    directory = write_tables(tmp_path / "shop", LAYOUT.format(users="users.csv.gz", buys="buys"))
    write_files(directory, users_csv_gz=gzip.compress(b"id,age\n1,30\n2,40\n"))
    for day, user in zip("abc", (1, 2, 1)):
        (part := directory / f"buys/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"user_id": [user], "item_id": [day]}), part / "part 0.parquet")
    write_files(directory / "buys", _SUCCESS="").joinpath(".SUCCESS").rename(directory / "buys/_SUCCESS")
    upload_files(directory, parse_location(url("shop")))
    return directory


def test_objects_prefixes_and_globs_are_read_as_files_are(tmp_path, url, shop, monkeypatch):
    expected = extract_contents(read_tables(shop))
    assert len(expected[1]) >= 2
    monkeypatch.setattr(tempfile, "tempdir", str(write_tables(tmp_path / "temporary")))
    layout = LAYOUT.format(users=url("shop/user*.gz"), buys=url("shop/buys/"))
    for data in write_tables(tmp_path / "remote", layout), url("shop"), url("shop/graph.toml"):
        assert extract_contents(read_tables(data)) == expected
    gc.collect()
    assert not list((tmp_path / "temporary").iterdir())


def test_a_load_downloads_each_object_once_and_names_it_without_credentials(tmp_path, url, shop, monkeypatch):
    downloaded, download = [], ObjectUrl.download
    monkeypatch.setattr(ObjectUrl, "download", lambda url, file: downloaded.append(url) or download(url, file))
    data = write_tables(tmp_path / "remote", LAYOUT.format(users=url("shop/users.csv.gz"), buys=url("shop/buys")))
    output = run("load", data, "--replace", "--store", tmp_path / "graph.sqlite", "--json")
    assert str(parse_location(url("shop/users.csv.gz"))) in output and SECRET_KEY not in output
    assert len(downloaded) == len(set(downloaded)) == 5


def test_the_environment_may_give_the_endpoint_and_the_keys(s3, url, monkeypatch):
    (location := parse_location(url("a"))).write_bytes(b"content")
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{s3.port}", "REGION": REGION}
    for name, value in (variables | {"ACCESS_KEY_ID": ACCESS_KEY, "SECRET_ACCESS_KEY": SECRET_KEY}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert parse_location(str(location)).read_bytes() == parse_location(Path(str(location))).read_bytes() == b"content"


def test_dump_restore_and_export(tmp_path, url, shop):
    first, second, dense = (("--store", tmp_path / f"{name}.sqlite") for name in ("first", "second", "dense"))
    run("load", shop, *first)
    dumped = run_json("dump", url("dump"), *first)
    with pytest.raises(InvalidInputError, match="not empty"):
        run("dump", url("dump"), *first)
    run("load", url("dump"), "--replace", *second)
    assert run_json("dump", tmp_path / "dump", *second)["edges"] == dumped["edges"] == 2
    assert extract_contents(read_tables(tmp_path / "dump")) == extract_contents(read_tables(url("dump")))

    ModelStore(url("models")).publish(model := create_random_model())
    features = np.random.default_rng(0).normal(size=(3, model.spec.feature_width)).tolist()
    with write_atomically(parse_location(url("nodes.parquet"))) as path:
        pq.write_table(pa.table({"id": list("abc"), "features": features}), path)
    run("load", "--nodes", url("nodes.parquet"), *dense)
    for output in url("out.parquet"), url("out.npy"), tmp_path / "out.npy":
        assert SECRET_KEY not in run("export", output, *dense, "--models", url("models"))
    parquet, vectors, ids = (
        parse_location(url(f"out.{suffix}")).read_bytes() for suffix in ("parquet", "npy", "ids.json")
    )
    assert vectors == (tmp_path / "out.npy").read_bytes()
    assert pq.read_table(io.BytesIO(parquet)).to_pydict() == {
        "id": json.loads(ids)["ids"],
        "embedding": np.load(io.BytesIO(vectors)).tolist(),
    }


def test_a_directory_whose_upload_failed_is_refused(tmp_path, url, shop, monkeypatch):
    api.load(shop, store := tmp_path / "graph.sqlite")
    uploaded, upload = [], ObjectUrl.upload

    def fail_third_upload(url, source):
        uploaded.append(url)
        if len(uploaded) == 3:
            raise UnavailableError("The network failed.")
        upload(url, source)

    monkeypatch.setattr(ObjectUrl, "upload", fail_third_upload)
    with pytest.raises(UnavailableError):
        api.dump(url("dump"), store)
    for data in url("dump"), api.Graph.from_files(nodes=url("dump/*.parquet")):
        with pytest.raises(InvalidInputError, match="incomplete"):
            api.load(data, store, replace=True)


def test_a_second_writer_of_a_directory_is_refused(url):
    location = parse_location(url("directory"))
    with pytest.raises(InvalidInputError, match="not empty"), write_atomically(location) as first:
        write_files(first, a="")
        with write_atomically(location) as second:
            write_files(second, b="")
    assert list(location.list_files()) == ["b"]


def test_an_interrupted_write_leaves_a_whole_object(url):
    (location := parse_location(url("out"))).write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), write_atomically(location) as path:
        path.write_bytes(b"new")
        raise ZeroDivisionError
    assert location.read_bytes() == b"old"

    class InterruptingSource:
        blocks = iter([b"first ", b"second", b""])

        def read(self, size):
            if (block := next(self.blocks)) == b"second":
                signal.raise_signal(signal.SIGINT)
            return block

    with pytest.raises(KeyboardInterrupt):
        location.upload(InterruptingSource())
    assert location.read_bytes() == b"first second"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda url: url, "No object matches s3://bucket/test"),
        (lambda url: url.replace(SECRET_KEY, f"wrong/{SECRET_KEY}"), "s3://bucket/test.* cannot be accessed"),
        (lambda url: url.replace(SECRET_KEY, f"a@{SECRET_KEY}"), "this URL is none of them"),
        (lambda url: url.replace("s3:", "s3a:"), "this URL is none of them"),
        (lambda url: url.replace("s3:", "postgresql:"), "sageserve init"),
        (lambda url: f"{url}&secret_key={SECRET_KEY}", "may have only the settings"),
    ],
)
def test_errors_show_no_credentials(tmp_path, url, change, message):
    invalid = change(url("missing.csv"))
    layout = write_tables(tmp_path / "data", f'[nodes.user]\nfile = "{invalid}"')
    for arguments in [invalid], [layout], ["--nodes", f"user={invalid}"]:
        with pytest.raises(SageServeError, match=message) as raised:
            run("load", *arguments, "--store", tmp_path / "graph.sqlite")
        assert SECRET_KEY not in "".join(traceback.format_exception(raised.value))
