"""Printing results and progress."""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from sageserve.errors import escape_unprintable, format_list
from sageserve_kernels.locations import Location

if TYPE_CHECKING:
    from sageserve.api.watching import Watcher

# User text is in double quotes. It is matched only so that it is left unchanged.
_QUOTED_TEXT_OR_SETTING = re.compile(r'"(?:\\"|[^"])*"|`(\w+)`')


def format_settings_as_flags(message: str) -> str:
    """Replace the settings that `message` names with their flags: `cache_size` becomes --cache-size."""
    root: Any = click.get_current_context().find_root().command
    commands = [*root.commands.values(), *root.commands["models"].commands.values()]
    flags = {name for command in commands for option in command.params for name in option.opts + option.secondary_opts}

    def replace_setting(match: re.Match[str]) -> str:
        flag = "--" + (match[1] or "").replace("_", "-")
        return flag if flag in flags else match[0]

    return _QUOTED_TEXT_OR_SETTING.sub(replace_setting, message)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, default=lambda array: array.tolist()))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[escape_unprintable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def print_fields(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(fields)
    print_table(
        [
            (name.replace("_", " "), format_briefly(value))
            for name, value in fields.items()
            if value not in ([], (), {}, None)
        ]
    )


def describe_vector_files(out: Location) -> str:
    return f"{out}, with their ids in {out.with_suffix('.ids.json')}" if out.suffix.lower() == ".npy" else str(out)


def create_watcher() -> Watcher:
    """Return a watcher that writes progress and notes to standard error."""
    from sageserve.api.watching import Watcher, show_progress_bar

    return Watcher(show_progress_bar, lambda note: click.echo(format_settings_as_flags(note), err=True))


def format_briefly(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={format_briefly(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return format_list(value, 16, format_briefly)
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else str(value)
