"""Options that several commands share. Each group arrives in the command as one object."""

import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from sageserve.api.defaults import DEFAULT_MODELS, DEFAULT_STORE
from sageserve.errors import InvalidInputError
from sageserve_kernels.locations import Location, is_url, parse_location

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
POSITIVE = click.IntRange(1, 2**31 - 1)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Size(click.ParamType[int]):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not (parts := re.fullmatch(r"(\d+\.?\d*) ?((?:[kmgt]i?)?)b?", str(value).lower())):
            self.fail(f"{value!r} is not a size such as 500MB or 2GB.", param, ctx)
        return int(float(parts[1]) * _UNITS[parts[2]])


class Number(click.FloatRange):
    """A float range that also refuses NaN and infinity."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return float(number)


class PathOrUrl(click.Path):
    """A local path, or a URL in object storage."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(path_type=Path, **settings)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return parse_location(value) if is_url(value) else super().convert(value, param, ctx)


class _Text(click.types.StringParamType):
    envvar_list_splitter = "\0"  # a variable is one value, whatever spaces it holds


def option(name: str, help: str, *, dest: str | None = None, **settings: Any) -> Decorator:
    variable = "SAGESERVE_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(*filter(None, (name, dest)), help=help, envvar=variable, **settings)


def list_option(name: str, help: str, **settings: Any) -> Decorator:
    """Return an option for a comma-separated list. Repeated options are concatenated."""
    return option(
        name, help, multiple=True, type=_Text(), callback=lambda _, __, lists: ",".join(lists) or None, **settings
    )


def flag(name: str, help: str, **settings: Any) -> Decorator:
    return option(name, help, is_flag=True, **settings)


def group(argument: str, build: Callable[..., Any], *members: Decorator) -> Decorator:
    """Add the `members` options to a command, which receives `build(**values)` as `argument` instead."""

    names = _list_parameter_names(members)

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def run_command(**values: Any) -> Any:
            built = build(**{name: values.pop(name) for name in names})
            return command(**values, **{argument: built})

        return _apply_decorators(run_command, members)

    return decorate


def _apply_decorators(function: Callable[..., Any], members: Sequence[Decorator]) -> Callable[..., Any]:
    for member in reversed(members):
        function = member(function)
    return function


def _list_parameter_names(members: Sequence[Decorator]) -> list[str]:
    command = click.command("members")(_apply_decorators(lambda: None, members))
    return [str(parameter.name) for parameter in command.params]


def _build_store_settings(**values: Any) -> Any:
    from sageserve_graph_store.opening import StoreSettings

    context = click.get_current_context()
    is_default = context.get_parameter_source("url") == click.ParameterSource.DEFAULT
    # The image sets this, because a file in a container would vanish with it.
    if os.environ.get("SAGESERVE_REQUIRE_STORE") and is_default and context.params.get("from_store", True):
        raise InvalidInputError(
            "There is no default store here. Set --store or SAGESERVE_STORE, as in redis://HOST:6379."
        )
    return StoreSettings(**values)


def _build_store_settings_if_set(**values: Any) -> Any:
    sources = map(click.get_current_context().get_parameter_source, ("url", "graph"))
    return None if set(sources) == {click.ParameterSource.DEFAULT} else _build_store_settings(**values)


def _build_data_options(data: Location | None, **values: Any) -> Any:
    from sageserve_tables.options import DataOptions, locate_data

    return DataOptions(**locate_data(data), **values)


def _build_client(call_timeout: float, **values: Any) -> Any:
    from sageserve_client import Client

    return click.get_current_context().with_resource(Client(timeout_seconds=call_timeout, **values))


def _build_store_or_server_client(**values: Any) -> Any:
    """Connect to whichever is set. The command line overrides the environment. The default is the store."""
    from sageserve.api.local import StoreClient

    context = click.get_current_context()

    def is_set_by(source: click.ParameterSource, *names: str) -> bool:
        return source in map(context.get_parameter_source, names)

    command_line, environment = click.ParameterSource.COMMANDLINE, click.ParameterSource.ENVIRONMENT
    source = command_line if is_set_by(command_line, "url", "graph", "address") else environment
    if is_set_by(source, "address") and is_set_by(source, "url", "graph"):
        raise InvalidInputError("Both a store and a server are named. Give either --store and --graph, or --server.")
    store_values = {name: values.pop(name) for name in _list_parameter_names(_STORE_MEMBERS)}
    if is_set_by(source, "address"):
        return _build_client(**values)
    return context.with_resource(StoreClient(_build_store_settings(**store_values)))


def gather_ids(words: tuple[str, ...], ids: tuple[str, ...], ids_file: Path | None) -> list[str]:
    if not ids_file:
        return [*words, *ids]
    from sageserve_tables.readers.id_lists import read_id_file

    return [*words, *ids, *read_id_file(ids_file)]


json_flag = flag("--json", "Print JSON.", dest="as_json")
models_directory = option(
    "--models",
    "The directory of model versions, or an s3:// or gs:// URL.",
    default=DEFAULT_MODELS,
    type=PathOrUrl(file_okay=False),
)
model_version = option("--model-version", "The version to use.  [default: the promoted one]", type=POSITIVE)
cache_size = option(
    "--cache-size",
    "The most memory for the graph and the models' states, over all workers. Only what is needed is used.  "
    "[default: 60% of what the process may use]",
    dest="cache_bytes",
    type=Size(),
)
_STORE_MEMBERS = (
    option(
        "--store",
        "An SQLite file, or a redis://, rediss://, unix://, redis+cluster:// or redis+sentinel:// URL.",
        dest="url",
        default=DEFAULT_STORE,
    ),
    option("--graph", "Which of the store's graphs.", default="default"),
    option(
        "--store-timeout",
        "Seconds to wait for Redis.  [default: 5 in a server, and otherwise 60]",
        dest="timeout_seconds",
        type=Number(0.01, 3600),
    ),
    option(
        "--wait-replicas",
        "Acknowledge an update only once this many replicas of each shard have it.  [default: 1, where there are any]",
        type=click.IntRange(0),
    ),
    flag("--allow-data-loss", "Write to a Redis that has no append-only file."),
)
store = group("store", _build_store_settings, *_STORE_MEMBERS)
optional_store = group("store", _build_store_settings_if_set, *_STORE_MEMBERS[:3])
DATA_MEMBERS = (
    option("--nodes", "Node tables, as [KIND=]GLOB. May be repeated.", multiple=True),
    option("--edges", "Edge tables, as [KIND:KIND=]GLOB. May be repeated.", multiple=True),
    option(
        "--features-file",
        "A .npy matrix with a row for each row of the node table.",
        dest="features",
        type=EXISTING_FILE,
    ),
    flag("--directed", "An edge's target draws from its source, and not the other way.", default=None),
    option("--id-column", "The node ids, if not under a usual name."),
    list_option("--label-column", "The labels; or several 0/1 columns, with commas, for multi-label."),
    option("--split-column", "The column that holds train, val or test."),
    list_option("--feature-columns", "Names or patterns, with commas.  [default: all that are of use]"),
    option("--source-column", "The edges' sources."),
    option("--target-column", "The edges' targets."),
    option("--weight-column", "The edges' weights. In a file with no header, its number."),
    flag("--drop-dangling", "Leave out edges to unknown nodes, and report how many."),
    option("--fill-blanks", "Put this number in empty feature cells, and report how many.", type=Number(-1e20, 1e20)),
    list_option("--ignore-columns", "Names or patterns of columns to leave out, with commas."),
    option("--time-column", "The rows' times, if not under a usual name."),
    option("--half-life", "Sample at random, favouring recent edges by this much, as in 30d.  [default: the newest]"),
    flag(
        "--typed/--plain",
        "Read kinds, relations, raw columns and times; or numbers alone, as one relation.  [default: by the data]",
        default=None,
    ),
)
_DATA_ARGUMENT = click.argument("data", required=False, type=PathOrUrl())
data = group("data", _build_data_options, _DATA_ARGUMENT, *DATA_MEMBERS)
data_and_task = group(
    "data",
    _build_data_options,
    _DATA_ARGUMENT,
    *DATA_MEMBERS,
    option("--task", "Which of a graph.toml's tasks."),
    option("--recommend", "Rank this relation's targets."),
    option("--predict", "What the labels are.  [default: label]", type=click.Choice(["label", "number"])),
)
_CLIENT_MEMBERS = (
    option("--server", "The server's address.", dest="address", default="127.0.0.1:50051"),
    option("--timeout", "Seconds to wait for each call.", dest="call_timeout", default=30.0, type=Number(0.001, 86400)),
    option("--token", "A bearer token. SAGESERVE_TOKEN keeps it out of the list of processes."),
    flag("--tls", "Use TLS, trusting the public authorities."),
    option("--tls-ca", "Use TLS, trusting this authority.", type=EXISTING_FILE),
    option("--client-cert", "A certificate for mutual TLS.", dest="tls_cert", type=EXISTING_FILE),
    option("--client-key", "Its key.", dest="tls_key", type=EXISTING_FILE),
    flag("--insecure", "Send the token to another machine without TLS."),
)
client = group("client", _build_client, *_CLIENT_MEMBERS)
store_or_server = group("client", _build_store_or_server_client, *_STORE_MEMBERS, *_CLIENT_MEMBERS)
ID_WORDS = click.argument("words", metavar="[IDS]...", nargs=-1)
IDS_FILE = click.option(
    "--ids-file",
    help="A table with a column of ids, or text with one on each line. - is standard input.",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
)
# These have no variables, since one that was set for another command must not choose what is removed.
ids = group("ids", gather_ids, ID_WORDS, click.option("--id", "ids", help="May be repeated.", multiple=True), IDS_FILE)
ray_address = option(
    "--ray", "Run on the Ray cluster whose head is at HOST:PORT, or auto for this node's.", is_eager=True
)


def ray_workers(help: str) -> Decorator:
    """`serve` reads SAGESERVE_WORKERS too, so without --ray the variable is ignored."""

    def select_value(ctx: click.Context, _: click.Parameter, worker_count: int | None) -> int | None:
        is_variable = ctx.get_parameter_source("workers") == click.core.ParameterSource.ENVIRONMENT
        return None if is_variable and not ctx.params.get("ray") else worker_count

    return option("--workers", help, type=POSITIVE, callback=select_value)
