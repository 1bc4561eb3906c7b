"""What a graph is made of, and how it is stored."""

import json
import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property

from sageserve.errors import PreconditionError
from sageserve_graph_store.sampling_priority import SAMPLING_RULE
from sageserve_graph_store.schema import Schema

# Format 2 adds a generation to the keys in Redis, format 3 a schema and records, and format 4 field times in records.
GRAPH_FORMATS = (1, 2, 3, 4)


@dataclass(frozen=True)
class GraphHeader:
    schema: Schema
    # Tells this graph from an earlier one of the same name.
    uid: str = field(default_factory=lambda: secrets.token_hex(8))
    # The kinds of node that have their own block of features. None where the graph's creator did not say.
    kinds: tuple[str, ...] | None = None
    # Keeps the keys of a graph that was built to replace another apart from that one's.
    generation: str = ""
    # The format that it was decoded from. `encode` always writes the current one.
    stored_format: int = field(default=GRAPH_FORMATS[-1], compare=False)

    @classmethod
    def create_dense(
        cls,
        feature_width: int,
        feature_names: tuple[str, ...] = (),
        directed: bool = False,
        kinds: tuple[str, ...] | None = None,
    ) -> GraphHeader:
        return cls(Schema.create_dense(feature_width, feature_names, directed), kinds=kinds)

    @cached_property
    def feature_width(self) -> int:
        """The length of a dense row, or 0 where nodes are stored as records."""
        return self.schema.kinds[0].columns[0].width if self.schema.is_dense else 0

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        return self.schema.kinds[0].columns[0].element_names if self.schema.is_dense else ()

    @cached_property
    def directed(self) -> bool:
        """Whether the store keeps incoming and outgoing sets. With records, the tags hold each edge's direction."""
        return self.schema.is_dense and self.is_directed

    @property
    def is_directed(self) -> bool:
        """Whether every relation is directed."""
        return bool(self.schema.relations) and all(relation.directed for relation in self.schema.relations)

    def encode(self) -> str:
        fields = {
            "format": GRAPH_FORMATS[-1],
            "sampling": SAMPLING_RULE,
            "feature_width": self.feature_width,
            "feature_names": self.feature_names,
            "directed": self.directed,
            "uid": self.uid,
            "kinds": self.kinds,
            "generation": self.generation,
        }
        return json.dumps(fields | ({} if self.schema.is_dense else {"schema": self.schema.to_json()}))

    def migrate_before_write(self) -> GraphHeader | None:
        """Return the header to store with the next update, if its format could not describe what that writes."""
        if self.schema.timed and self.stored_format < GRAPH_FORMATS[-1]:  # whose records have no field times
            return replace(self, stored_format=GRAPH_FORMATS[-1])
        return None

    def renew_uid(self) -> GraphHeader:
        """Return the header with a new uid, which makes every reader drop its cache."""
        return replace(self, uid=secrets.token_hex(8))

    def replace_schema(self, schema: Schema) -> GraphHeader:
        return replace(self.renew_uid(), schema=schema)

    @classmethod
    def decode(cls, text: str | bytes) -> GraphHeader:
        fields = json.loads(text)
        if fields["format"] not in GRAPH_FORMATS or fields.get("sampling") != SAMPLING_RULE:
            raise PreconditionError(
                f"The graph is stored in format {fields['format']} with the sampling rule {fields.get('sampling')}; "
                f"this release reads formats up to {GRAPH_FORMATS[-1]} with {SAMPLING_RULE}. Upgrade sageserve."
            )
        kinds = fields.get("kinds")
        if "schema" in fields:
            schema = Schema.from_json(fields["schema"])
        else:
            schema = Schema.create_dense(fields["feature_width"], tuple(fields["feature_names"]), fields["directed"])
        return cls(
            schema=schema,
            uid=fields["uid"],
            kinds=None if kinds is None else tuple(kinds),
            generation=fields.get("generation", ""),
            stored_format=fields["format"],
        )
