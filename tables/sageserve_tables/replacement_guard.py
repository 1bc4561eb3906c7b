"""The checks that prevent `replace` from losing updates, or from changing a graph's format by accident."""

from collections.abc import Callable
from dataclasses import dataclass

from sageserve.errors import GraphMissingError, InvalidInputError, PreconditionError
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.schema import Schema, normalize_column_name
from sageserve_graph_store.store import GraphStore

_AFTER_ANY_SEQUENCE = 2**62


@dataclass(frozen=True)
class ReplaceOptions:
    discard_updates: bool = False  # allows dropping the updates that are acknowledged during the load
    new_graph: bool = False  # infers all types again, and skips `validate_headers`
    # Called with the stored header and the new one before anything is written. It raises to refuse the replacement.
    validate_headers: Callable[[GraphHeader, GraphHeader], object] = lambda stored, new: None


class ReplacementGuard:
    """Create it before the data is read, since the data cannot hold any update that is acknowledged later."""

    def __init__(self, store: GraphStore, options: ReplaceOptions) -> None:
        self._store = store
        self._options = options
        initial_head = self._initial_head = self._read_head()
        # The version that the stored graph must still have at the switch.
        self.required_head = None if options.discard_updates else initial_head
        # The header whose column types and format the new graph keeps.
        self._stored_header = (
            store.read_header() if initial_head and initial_head.sequence and not options.new_graph else None
        )

    @property
    def stored_record_schema(self) -> Schema | None:
        """The schema whose column types the new graph keeps."""
        header = self._stored_header
        return header.schema if header and not header.schema.is_dense else None

    def require_unchanged(self) -> None:
        head = self._read_head()
        if not self._options.discard_updates and head and head.sequence and head != self._initial_head:
            raise PreconditionError(
                "The stored graph was updated while this load ran, and replacing it would drop those updates, so it "
                "was kept. Pause its writers and run the load again, load without `replace`, or set `discard_updates`."
            )

    def validate_header(self, header: GraphHeader, is_format_inferred: bool) -> None:
        """`is_format_inferred` is whether only the cells decided between dense rows and records."""
        if not (stored := self._stored_header):
            return
        changes_format = stored.schema.is_dense != header.schema.is_dense
        if changes_format and is_format_inferred and _get_column_names(stored) & _get_column_names(header):
            before, after = ("plain", "typed") if stored.schema.is_dense else ("typed", "plain")
            raise InvalidInputError(
                f"The stored graph is {before}, and these tables would now be read as {after}, which its models cannot "
                f"serve. Set `{before}` to keep it so, or `{after}` to change it."
            )
        self._options.validate_headers(stored, header)

    def _read_head(self) -> Head | None:
        """Read only the log, since a graph whose shards disagree must still be replaceable."""
        try:
            return self._store.log_after(_AFTER_ANY_SEQUENCE)[0]
        except GraphMissingError:
            return None


def _get_column_names(header: GraphHeader) -> set[str]:
    if header.schema.is_dense:
        return set(header.feature_names)
    return {normalize_column_name(column.name) for kind in header.schema.kinds for column in kind.columns}
