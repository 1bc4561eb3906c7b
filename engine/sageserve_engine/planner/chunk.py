"""Some of a request's nodes, with what has been read from the store for them, and what their plan still needs."""

from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np

from sageserve.errors import InvalidInputError, NotFoundError, quote
from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.samples import SPARE_MEMBERS
from sageserve_engine.cache.sync import Sync
from sageserve_engine.planner.misses import MISSING_PAGE, MISSING_RECORD, MISSING_SAMPLE
from sageserve_engine.planner.outcomes import NeedsCatchUp, NeedsPages, NeedsRead, NeedsStoredState
from sageserve_engine.planner.overlay import NO_PAGES
from sageserve_engine.planner.pages import PageBindings, PageCache
from sageserve_engine.planner.parsed_request import ParsedRequest
from sageserve_engine.planner.plan import Plan, PlanOptions
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.resolver.resolve import Delta
from sageserve_graph_store.resolver.skipped import FieldNames, create_unknown_node_error, describe_required_input
from sageserve_graph_store.resolver.stored_state import NO_STORED_ARRAYS, StoredState
from sageserve_graph_store.store import Query
from sageserve_kernels.arrays import Ints, Records, sort_unique
from sageserve_kernels.packed_arguments import PackedArguments, pack_arguments
from sageserve_model_store.schema_binding import SchemaBinding

_CONTEXT_FIELDS = FieldNames("context_nodes", "context_edges", "skip_unknown_neighbors")


@cache
def pack_no_reads() -> PackedArguments:
    """Return the argument `fetched` of `plan_chunk`, for a mutation that has read nothing from the store."""
    return pack_arguments((NO_STORED_ARRAYS, NO_PAGES))


class Chunk:
    _has_reads = False  # of stored state or of pages

    def __init__(
        self, parsed: ParsedRequest, binding: SchemaBinding, sync: Sync, pages: Callable[[], PageCache], indices: Ints
    ) -> None:
        """`indices` are those of its nodes in the request, and `pages` returns that request's."""
        self.indices = indices
        self.unknown_neighbors: dict[int, list[bytes]] = {}  # by the chunk's node, as of the last plan
        self._request = parsed.request
        self._binding = binding
        self._sync = sync
        self._get_pages = pages
        self._page_bindings: PageBindings = {}
        self._mutation = parsed.build_mutation(indices)
        self.first_row = len(self._mutation.rows) - len(indices)
        self._position = sync.position  # no entry up to here has changed the stored state

    @cached_property
    def _stored(self) -> StoredState:
        return StoredState(self._mutation.ids)

    def compute_name_owners(self) -> Ints:
        """Return, for each name, the chunk's node that gives it, or -1 if it may affect any of them."""
        owners = np.full(len(self._stored.hashes), -1)
        rows = self._mutation.rows[self.first_row :]
        links = self._mutation.links[rows["links_start"][0] :]
        link_owners = np.arange(len(rows)).repeat(rows["links_end"] - rows["links_start"])
        owners[links["source"]] = owners[links["target"]] = link_owners
        owners[rows["node"]] = np.arange(len(rows))
        return owners

    def get_ids(self, tier: GraphTier, numbers: Ints) -> list[bytes]:
        """Return the ids behind node numbers of this chunk's overlay."""
        stored = iter(tier.get_ids(numbers[numbers < tier.slot_capacity].astype(np.int64)))
        names = (numbers - tier.slot_capacity).tolist()
        return [self._stored.ids.get(name) if name >= 0 else next(stored) for name in names]

    def build_plan(
        self, plan: Plan, tier: GraphTier, head: Head, options: PlanOptions
    ) -> NeedsRead | NeedsStoredState | NeedsCatchUp | None:
        """Build `plan` at the tier's version `head`, or return what resolving needs. The plan may still have misses."""
        mutation, fetched = self._mutation, pack_no_reads()
        if self._has_reads:
            if head.sequence > self._sync.position.head.sequence:  # another process has moved the tier
                return NeedsCatchUp()
            self._discard_changed(head)
            pages = self._get_pages().build_tables(self._page_bindings, tier, head) if self._page_bindings else NO_PAGES
            if isinstance(pages, Query):
                return NeedsRead(pages)
            mutation, fetched = mutation._replace(ids=self._stored.ids), pack_arguments((self._stored.arrays, pages))
        plan.build(mutation, fetched, options)
        self.unknown_neighbors = {}
        if not plan.resolution or plan.resolution.is_settled:
            return None
        resolution = plan.resolution.details
        if len(resolution.unread_names):
            return NeedsRead(Query(exists=list(set(mutation.ids.take(resolution.unread_names).tolist()))))
        if len(resolution.requests):
            self._stored.exists, self._has_reads = resolution.exists, True
            return NeedsStoredState(partial(self._read_stored_state, resolution.requests, head.weighted))
        delta, known = resolution.delta, plan.resolution.known
        if len(known) < len(self.indices) or np.count_nonzero(delta.outcomes["unknown_count"]):
            self.unknown_neighbors = self._report_unknown(delta, known)
        if len(resolution.unread_slots):
            return NeedsRead(Query(features=tier.get_ids(sort_unique(resolution.unread_slots))))
        return None

    def convert_misses(self, tier: GraphTier, views: Records, misses: Records) -> NeedsRead | NeedsPages:
        """Return the read that supplies the listed misses. The tier's come first, since they may replace pages."""
        misses = misses[1 : 1 + misses[0]["node"]]
        samples, records, pages = (
            misses[misses["type"] == each] for each in (MISSING_SAMPLE, MISSING_RECORD, MISSING_PAGE)
        )
        if len(pages) < len(misses):
            owners, ids = (tier.get_ids(sort_unique(each["node"]).astype(np.int64)) for each in (samples, records))
            depth = int(samples["depth"].max(initial=0)) + SPARE_MEMBERS
            return NeedsRead(Query(features=ids, samples=tier.codec.list_set_names(owners), depth=depth))
        own_nodes = views["own_node"][pages["scope"]]
        requests = self._get_pages().list_requests(pages, own_nodes, partial(self.get_ids, tier))
        self._has_reads = True
        return NeedsPages(partial(self._get_pages().read, requests, self._page_bindings))

    def _read_stored_state(self, requests: np.ndarray, is_weighted: bool) -> None:
        position = self._sync.position
        self._discard_changed(position.head)
        self._position = position
        codec = get_codec(self._binding.schema)
        self._stored.read(
            requests, codec, lambda query: self._sync.read(query)[1], is_weighted or position.head.weighted
        )

    def _discard_changed(self, head: Head) -> None:
        if not self._stored.is_empty:
            entries = self._position.list_entries(self._position.head, head)
            self._stored.discard_changed(None if entries is None else [change for _, change in entries])

    def _report_unknown(self, delta: Delta, known: Ints) -> dict[int, list[bytes]]:
        """Return each known node's unknown neighbours, or raise if the request does not allow skipping."""
        request, schema = self._request, self._binding.schema
        if len(delta.outcomes) > 1 and delta.outcomes[0]["unknown_count"] and not request.skip_unknown_neighbors:
            raise create_unknown_node_error(schema, self._mutation, delta, 0, _CONTEXT_FIELDS)
        rows = self._mutation.rows[self.first_row :]
        if len(known) < len(rows) and not request.skip_unknown_nodes:
            index = np.setdiff1d(np.arange(len(rows)), known)[0]
            name, kind = request.nodes.describe("nodes", self.indices[index]), rows[index]["kind"]
            if self._binding.kinds[kind] < 0:
                raise InvalidInputError(
                    f"{name} is of {schema.kinds[kind].describe()}, which this model was not trained on."
                )
            required = describe_required_input(schema, kind)
            raise NotFoundError(f"{name} is not in the graph. Give its {required}, or set `skip_unknown_nodes`.")
        by_node: dict[int, list[bytes]] = {}
        links = np.flatnonzero(delta.unknown_endpoints[rows["links_start"][0] :]) + rows["links_start"][0]
        owners = np.searchsorted(rows["links_end"], links, "right")
        is_reported = np.isin(owners, known)
        neighbors = self._stored.list_ids(delta.unknown_endpoints[links[is_reported]] - 1)
        for owner, neighbor in zip(owners[is_reported].tolist(), neighbors):
            if not request.skip_unknown_neighbors:
                raise NotFoundError(
                    f"{request.nodes.describe('nodes', self.indices[owner])} links to {quote(neighbor)}, which is not "
                    "in the graph. Add it, or set `skip_unknown_neighbors`."
                )
            by_node.setdefault(owner, []).append(neighbor)
        return by_node
