"""The UpdateGraph RPC. The calls of a batch are committed together, and so share one fsync."""

import hashlib
from collections.abc import Callable

from sageserve.errors import SageServeError, StoreFullError
from sageserve.limits import Limits
from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve_graph_store.retention import erase_history
from sageserve_graph_store.store import GraphStore
from sageserve_graph_store.update import Update, UpdateResult
from sageserve_graph_store.write_attempt import NodesExistError, Outcome, WriterCache
from sageserve_graph_store.writer import GraphWriter
from sageserve_server.batching import Call, Outcomes, sanitize_error
from sageserve_server.codec import requests
from sageserve_server.handlers.event_runs import EventModel, EventRun, EventRunCall, has_update_after_read


class UpdateHandler:
    def __init__(
        self,
        store: GraphStore,
        limits: Limits,
        on_write: Callable[[], object] = lambda: None,
        cache: WriterCache | None = None,
        get_event_model: Callable[[], EventModel] | None = None,
    ) -> None:
        self._get_event_model = get_event_model
        self._store = store
        self._writer = GraphWriter(store, limits, cache)
        self._on_write = on_write
        self._limits = limits

    def handle_batch(self, calls: list[Call]) -> Outcomes:
        updates: dict[Call, Update] = {}
        for call in calls:
            try:
                if isinstance(call, EventRunCall):
                    self._commit_event_run(call)
                    call.is_finished = True
                    yield call, b""
                else:
                    updates[call] = self._decode_update(call)
            except SageServeError as error:
                yield call, sanitize_error(error)
        outcomes = self._writer.write_together(list(updates.values())) if updates else []
        self._on_write()
        erasures = [
            call.request.erase and isinstance(outcome, UpdateResult) for call, outcome in zip(updates, outcomes)
        ]
        try:
            if any(erasures):
                erase_history(self._store)
        except SageServeError as error:
            outcomes = [error if is_erasure else outcome for is_erasure, outcome in zip(erasures, outcomes)]
        yield from _encode_outcomes(updates, outcomes).items()

    def _commit_event_run(self, call: EventRunCall) -> None:
        if not self._get_event_model:
            return
        model = self._get_event_model()
        run = EventRun(call.items, model, self._limits, self._decode_update)
        while has_update_after_read(run.items):
            updates = run.get_updates()
            try:
                outcomes = self._writer.write_if_new(list(updates.values()), run.list_ids())
            except NodesExistError as error:
                run.truncate_before(error.ids)
                continue
            except StoreFullError:  # nothing was written, and some of the updates may have other outcomes
                return
            except SageServeError as error:
                outcomes = [error] * len(updates)
            self._on_write()
            call.length, call.model_version = len(run.items), model.version
            call.update_outcomes = _encode_outcomes(updates, outcomes)
            return

    def _decode_update(self, call: Call) -> Update:
        request = call.request
        self._limits.enforce("max_update_items", call.size, "The update has {} nodes and edges")
        return Update(
            requests.decode_nodes(request.upsert_nodes, self._limits, "max_update_items"),
            requests.decode_edges(request.upsert_edges),
            [node_id.encode() for node_id in request.remove_node_ids],
            requests.decode_edges(request.remove_edges),
            request.skip_unknown,
            request.request_id.encode(),
            hashlib.sha256(call.raw).hexdigest()[:16] if request.request_id else "",
            remove_node_times=list(request.remove_node_times),
        )


def _encode_outcomes(updates: dict[Call, Update], outcomes: list[Outcome]) -> dict[Call, bytes | SageServeError]:
    return {
        call: _encode_response(update, outcome) if isinstance(outcome, UpdateResult) else sanitize_error(outcome)
        for (call, update), outcome in zip(updates.items(), outcomes)
    }


def _encode_response(update: Update, result: UpdateResult) -> bytes:
    response = MESSAGES.UpdateGraphResponse(graph_version=result.version, **result.counts._asdict())
    for node in result.skipped_nodes:
        response.skipped_node_ids.append(update.node_ids[node])
    for source, target in update.get_link_endpoints(result.skipped_links):
        response.skipped_edges.add(source_id=source, target_id=target)
    return response.SerializeToString()  # type: ignore[no-any-return]
