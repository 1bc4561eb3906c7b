"""The counts and the column roles that reading a graph's files reports."""

from dataclasses import dataclass, field

from sageserve.errors import escape_unprintable, format_list

_MAX_NAMES_SHOWN = 16


@dataclass
class Summary:
    nodes: int = 0
    edges: int = 0
    feature_width: int = 0
    directed: bool = False
    files: list[str] = field(default_factory=list)
    columns_taken: dict[str, str] = field(default_factory=dict)
    columns_left: list[str] = field(default_factory=list)
    repeated_nodes: int = 0
    earlier_rows: int = 0  # those of `repeated_nodes` that have an earlier time than their id's latest row
    repeated_edges: int = 0
    accumulated_edges: int = 0
    self_loops: int = 0
    dangling_edges: int = 0
    blank_nodes: int = 0  # that a key or an edge names, and their kind's table lacks
    blanks_filled: int = 0
    null_keys: int = 0
    # Rows and edges that were ignored, in whole or in part, because the stored graph has newer ones.
    nodes_late: int = 0
    edges_late: int = 0
    # The number of nodes of each kind, and of edges of each relation. Both are empty for a dense graph.
    kinds: dict[str, int] = field(default_factory=dict)
    relations: dict[str, int] = field(default_factory=dict)

    def describe(self) -> str:
        direction = "directed" if self.directed else "undirected"
        lines = [f"{self.nodes:,} nodes with {self.feature_width:,} features, and {self.edges:,} {direction} edges"]
        if self.kinds:
            lines = [f"{_format_counts(self.kinds, 'nodes')}, and {_format_counts(self.relations, 'edges')}"]
        lines.append(f"  files: {format_list(self.files, _MAX_NAMES_SHOWN, str)}")
        lines += [f"  {role}: {columns}" for role, columns in self.columns_taken.items()]
        if self.columns_left:
            lines.append(f"  columns left out: {format_list(self.columns_left, _MAX_NAMES_SHOWN, str)}")
        counts = {
            "repeated nodes dropped": self.repeated_nodes - self.earlier_rows,
            "earlier versions of rows, which are trained on but not stored": self.earlier_rows,
            "repeated edges dropped": self.repeated_edges,
            "repeated edges added to their pairs' weights": self.accumulated_edges,
            "self-loops dropped": self.self_loops,
            "dangling edges dropped": self.dangling_edges,
            "nodes with blank columns, for linked ids that their table lacks": self.blank_nodes,
            "blank cells filled": self.blanks_filled,
            "keys such as NULL, which make no link": self.null_keys,
            "rows older than the stored ones": self.nodes_late,
            "edges older than the stored ones": self.edges_late,
        }
        lines += [f"  {text}: {count:,}" for text, count in counts.items() if count]
        return "\n".join(map(escape_unprintable, lines))


def _format_counts(counts: dict[str, int], noun: str) -> str:
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    total = f"{sum(counts.values()):,} {noun}"
    return f"{total} ({parts})" if len(counts) > 1 else total
