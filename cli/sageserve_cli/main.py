"""The `sageserve` command. Commands import what they need when they run, so that --help answers at once."""

import gc
import signal
import sys
from typing import Any

import click

from sageserve.errors import SageServeError
from sageserve_cli import (
    change_commands,
    demo,
    drift,
    model_commands,
    remote_commands,
    serve,
    store_commands,
    training_commands,
)
from sageserve_cli.output import format_settings_as_flags


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SageServeError as error:
            error.args = (format_settings_as_flags(str(error)),)
            raise


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120},
)
@click.version_option(package_name="sageserve")
def sageserve() -> None:
    """GraphSAGE embeddings for new nodes, over a graph that changes while it is served.

    Start with `sageserve demo`. For your own graph: load, train, serve, embed.

    Every option can also be set as a variable: --cache-size is SAGESERVE_CACHE_SIZE.
    """


for module in demo, store_commands, change_commands, training_commands, model_commands, serve, remote_commands, drift:
    for command in module.COMMANDS:
        sageserve.add_command(command)


def main() -> None:
    signals_received: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        signals_received.append(signal_number)
        if signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        sys.exit()  # an exception, so that temporary files are removed

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)
    gc.set_threshold(100_000)  # importing the libraries makes a million objects, and none is garbage
    try:
        sageserve()
    except BaseException as error:
        # Libraries wrap an interruption in their own errors, so check the recorded signal.
        if signals_received:
            sys.exit(128 + signals_received[0])
        if isinstance(error, SageServeError):
            sys.exit(f"Error: {error}")
        if isinstance(error, OSError):
            sys.exit(f"Error: {error.filename or 'a system call failed'}: {error.strerror or error}.")
        raise
    finally:
        gc.freeze()  # otherwise the interpreter spends seconds on garbage collection at exit
