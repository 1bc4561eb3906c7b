"""The model store's guarantees in a real S3-compatible server."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from sageserve.errors import ModelNotFoundError, PreconditionError, UnavailableError
from sageserve_kernels.atomic_files import upload_files
from sageserve_kernels.locations import ObjectUrl
from sageserve_model_store import bucket_monitor
from sageserve_model_store.versions import ModelStore
from tests.support.commands import run
from tests.support.deployment import get_status
from tests.support.processes import wait_until
from tests.support.samples import create_random_model, to_bare_nodes
from tests.support.seaweedfs import SECRET_KEY


@pytest.fixture
def url(s3):
    return s3.create_url().format("models")


@pytest.fixture
def models(url, monkeypatch):
    """A store with the versions 1 and 2."""
    monkeypatch.setattr(bucket_monitor, "POLL_INTERVAL_SECONDS", 0.05)
    store = ModelStore(url)
    assert [store.publish(create_random_model(seed=seed)) for seed in (1, 2)] == [1, 2]
    return store


def intercept_upload(monkeypatch, name, action):
    """Call `action` once, just before the object `name` is written."""
    upload, actions = ObjectUrl.upload, [action]

    def upload_after_action(url, source):
        if url.name.startswith(name) and actions:
            actions.pop()()
        upload(url, source)

    monkeypatch.setattr(ObjectUrl, "upload", upload_after_action)


def test_promote_and_remove_and_no_number_is_reused(models, url):
    assert models.get_promoted_version() == 1
    with pytest.raises(PreconditionError, match="being served"):
        run("models", "remove", 1, "--models", url)
    run("models", "remove", 2, "--models", url)
    assert models.publish(model := create_random_model(seed=3)) == 3
    models.promote(3)
    assert (models.list_versions(), models.list_previously_promoted(), models.load().id) == ([1, 3], [1], model.id)
    assert "3 (promoted)" in run("models", "list", "--models", url)
    with pytest.raises(ModelNotFoundError, match="Versions: 1, 3"):
        models.load(2)
    assert SECRET_KEY not in repr(models.directory)


def test_a_copy_of_a_directory_is_a_store(tmp_path, url):
    model, holdout = (
        replace(create_random_model(), provenance={"refitted_on_all_data": True}),
        create_random_model(seed=5),
    )
    local, remote = ModelStore(tmp_path), ModelStore(url)
    local.publish(model, holdout)
    local.remove(local.publish(model))
    upload_files(tmp_path, remote.directory)
    assert (remote.load().id, remote.load_for_evaluation(1).id, remote.publish(model)) == (model.id, holdout.id, 3)


def test_a_version_is_invisible_until_it_is_whole(models, monkeypatch):
    def fail():
        assert "3/weights.safetensors" in models.directory.list_files() and models.list_versions() == [1, 2]
        raise UnavailableError("The network failed.")

    intercept_upload(monkeypatch, "model.json", fail)
    with pytest.raises(UnavailableError):
        models.publish(create_random_model())
    assert (models.list_versions(), models.publish(create_random_model())) == ([1, 2], 4)


def test_concurrent_publishers_get_distinct_numbers_and_their_own_files(url, monkeypatch):
    candidates = [create_random_model(seed=seed) for seed in range(6)]
    barrier, write_bytes, waited = threading.Barrier(len(candidates)), ObjectUrl.write_bytes, threading.local()

    def claim_simultaneously(url, data):
        if not vars(waited):
            waited.index = barrier.wait(60)
        write_bytes(url, data)

    monkeypatch.setattr(ObjectUrl, "write_bytes", claim_simultaneously)
    with ThreadPoolExecutor(len(candidates)) as executor:
        versions = list(executor.map(lambda model: ModelStore(url).publish(model), candidates))
    assert ModelStore(url).list_versions() == sorted(versions)
    assert [ModelStore(url).load(version).id for version in versions] == [model.id for model in candidates]


def test_a_version_that_is_being_promoted_cannot_be_removed(models, url, monkeypatch):
    def remove():
        with pytest.raises(PreconditionError, match="being promoted"):
            ModelStore(url).remove(2)

    intercept_upload(monkeypatch, "promoted", remove)
    models.promote(2)
    assert models.load().id == create_random_model(seed=2).id


def test_a_version_that_is_promoted_during_its_removal_is_kept(models, url, monkeypatch):
    intercept_upload(monkeypatch, ".removed", lambda: ModelStore(url).promote(2))
    with pytest.raises(PreconditionError, match="being served"):
        models.remove(2)
    models.promote(2)
    assert models.list_versions() == [1, 2]


def test_a_lease_protects_a_version_until_it_is_released_or_expires(models, url, monkeypatch):
    with ModelStore(url).lock_in_use(2), ModelStore(url).lock_loaded(1):
        wait_until(lambda: models.is_in_use(2) and models.list_loaded_versions() == [1])
        with pytest.raises(PreconditionError, match="still serving"):
            models.remove(2)
    wait_until(lambda: not (models.is_in_use(2) or models.list_loaded_versions()))
    (models.directory / ".leases/serving.2.dead").write_bytes(b"")
    assert models.is_in_use(2)
    monkeypatch.setattr(bucket_monitor, "LEASE_SECONDS", 0)
    models.remove(2)


def test_servers_follow_promotions_and_serve_through_an_outage(s3, models, url, deploy, tmp_path, monkeypatch):
    deployment = deploy(str(tmp_path / "graph.sqlite"))
    deployment.models = ModelStore(url)
    models.promote(models.publish(deployment.model))
    callers = [deployment.start_in_process(warm=False) for _ in range(2)]
    wait_until(lambda: models.is_in_use(3))
    with monkeypatch.context() as patch:
        patch.setattr(bucket_monitor, "MAX_LISTING_AGE_SECONDS", 0.5)
        s3.signal(signal.SIGSTOP)
        try:
            for caller in callers:
                assert (
                    get_status(caller.embed, to_bare_nodes([min(deployment.graph.features)]), model_version=1)
                    == "UNAVAILABLE"
                )
                deployment.change(caller)
                deployment.assert_served(caller)
        finally:
            s3.signal(signal.SIGCONT)
    models.promote(2)
    wait_until(
        lambda: all(
            caller.embed_response(to_bare_nodes([min(deployment.graph.features)])).model_version == 2
            for caller in callers
        )
    )
    wait_until(lambda: not models.is_in_use(3))
    models.remove(3)
