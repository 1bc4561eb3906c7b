"""Formatting an inferred configuration as a graph.toml, with comments that report each column's role."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import tomlkit
from tomlkit.items import InlineTable

from sageserve.errors import escape_unprintable
from sageserve_tables.config import EdgeSection, GraphConfig, NodeSection, TaskSection
from sageserve_tables.config_check import make_loadable
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.record_nodes import RecordNodeTable
from sageserve_tables.readers.relation_table import RelationTable
from sageserve_tables.readers.table_files import TableFile

type Locator = Callable[[list[TableFile]], dict[str, Any]]  # gives the keys that name a section's table

_PREAMBLE = """# How sageserve reads these tables. These are guesses: check them, and change what is wrong.
# To overrule a column's type, list it under categories, text, numbers, lists or dates. To leave it out, list it
# under ignore. Do that for any column that is known only after the label is.
"""
_TASK_EXAMPLES = """# Labels may have a table of their own, with one node labelled at many times:
# [tasks.NAME]
# file = "labels.csv"
# kind = "KIND"
#
# Or they may be computed from the events in a window after each of a series of times:
# [tasks.NAME]
# kind = "KIND"
# events = "EVENT_KIND"
# target = "count(*) = 0"
# horizon = "30d"
#
# Or the task may be to rank a relation's targets:
# [tasks.NAME]
# recommend = "RELATION"
"""


def format_config(
    config: GraphConfig, locate: Locator, settings: Mapping[str, Any] | None = None, comments: Sequence[str] = ()
) -> str:
    """`settings` are the keys before the first section, and `comments` the lines before those.

    `config` is first adjusted by `make_loadable`.
    """

    def format_section(
        group: str, name: str, files: list[TableFile], values: dict[str, Any], section_comments: list[str]
    ) -> str:
        table = tomlkit.table()
        table.update({key: value for key, value in (locate(files) | values).items() if value not in (None, [], {})})
        for comment in (*config.notes.get(str(files[0].path), ()), *section_comments):
            table.add(tomlkit.comment(escape_unprintable(comment)))
        return tomlkit.dumps({group: {name: table}})

    # A column such as `category` is the label only if nothing else could be.
    guess_label = len(config.nodes) == 1 and not config.tasks
    make_loadable(config, guess_label)
    top_level = dict(settings or {}) | ({"drop_dangling": True} if config.drop_dangling else {})
    head = "".join(f"# {escape_unprintable(line)}\n" for line in (*comments, *config.notes.get("", ())))
    blocks = [_PREAMBLE, head, tomlkit.dumps(top_level)]
    for nodes in config.nodes:
        blocks.append(format_section("nodes", nodes.name, nodes.file, *_describe_nodes(nodes, guess_label)))
    kinds, relation_names = [nodes.name for nodes in config.nodes], set[str]()
    for index, edges in enumerate(config.edges, 1):
        name = edges.name or "edges"
        relation_names.add(name := f"{name}_{index}" if name in relation_names else name)
        blocks.append(format_section("edges", name, edges.file, *_describe_edges(edges, kinds)))
    blocks += [format_section("tasks", task.name, task.file, _describe_task(task), []) for task in config.tasks]
    return "\n".join(filter(None, [*blocks, _TASK_EXAMPLES]))


def locate_files(directory: Path) -> Locator:
    """A table's parts are named by their directory, if they are in one below `directory`."""

    def locate(files: list[TableFile]) -> dict[str, Any]:
        paths = [file.path.relative_to(directory) for file in files]
        is_directory = len({path.parts[0] for path in paths}) == 1 and len(paths) > 1
        names = [paths[0].parts[0]] if is_directory or files[0].partition else [path.as_posix() for path in paths]
        return {"file": names if len(names) > 1 else names[0]}

    return locate


def _describe_nodes(section: NodeSection, guess_label: bool) -> tuple[dict[str, Any], list[str]]:
    """Return the section's keys and its comments."""
    table = RecordNodeTable(section, section.file[0], DataOptions(), guess_label)
    comments = [] if table.id else ["No column holds unique ids, so the rows are numbered from 1."]
    kind = table.infer_kind(None)
    values: dict[str, Any] = {"id": section.id, "label": None, "split": section.split}
    values |= {role: columns[0].raw_name for role, columns in table.labels.roles.items() if len(columns) == 1}
    values["time"] = table.time.raw_name if table.time else section.time
    values["links"] = _to_inline_table(msgspec.to_builtins(section.links))
    values |= {"categories": section.categories, "ignore": section.ignore}
    for column_type in dict.fromkeys(column.type for column in kind.columns):
        comments.append(f"As {column_type}: {', '.join(c.name for c in kind.columns if c.type == column_type)}")
    categories = [column.name for column in kind.columns if column.type == "category"]
    if categories and not section.links:
        example = _to_inline_table({categories[0]: categories[0].lower()}).as_string()
        comments.append(f"No column was taken for a key. To link the rows that share a value, add: links = {example}")
    if unused := [name for name in table.unused_columns if name not in section.ignore]:
        comments.append(f"Left out, as empty or as naming the row: {', '.join(unused)}")
    return values, comments


def _describe_edges(section: EdgeSection, kinds: list[str]) -> tuple[dict[str, Any], list[str]]:
    table = RelationTable(section, section.file[0], kinds, DataOptions())
    values: dict[str, Any] = {"source": table.kinds[0] or None, "target": table.kinds[1] or None}
    values |= {"source_column": section.source_column, "target_column": section.target_column}
    roles = {"relation_column": table.relation, "weight": table.weight, "time": table.time}
    values |= {key: header.raw_name if header else getattr(section, key) for key, header in roles.items()}
    values |= {"repeats": section.repeats, "ignore": section.ignore}
    comments = ["If only the target should draw from the source, add: directed = true"]
    if unused := [name for name in table.unused_columns if name not in section.ignore]:
        comments.append(f"Left out, since edges have no other columns: {', '.join(unused)}")
    return values, comments


def _describe_task(section: TaskSection) -> dict[str, Any]:
    return {key: getattr(section, key) for key in ("kind", "id", "time", "label", "split", "predict")}


def _to_inline_table(values: dict[str, Any]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update({key: _to_inline_table(value) if isinstance(value, dict) else value for key, value in values.items()})
    return table
