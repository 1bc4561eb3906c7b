"""Opening data with the source that suits its format."""

from dataclasses import replace

from sageserve_graph_store.schema import Schema
from sageserve_tables.config import GraphConfig
from sageserve_tables.format_detection import detect_config
from sageserve_tables.options import DataOptions
from sageserve_tables.sources.base import GraphSource
from sageserve_tables.sources.dense import DenseSource
from sageserve_tables.sources.record_dump import RecordDumpSource
from sageserve_tables.sources.records import RecordSource


def open_source(
    options: DataOptions, known: Schema | None = None, replaced: Schema | None = None, needs_labels: bool = False
) -> GraphSource:
    """Open data as records if `known` is set, and otherwise in its detected format. See `RecordSource`."""
    config = detect_config(replace(options, typed=True) if known else options)
    return open_configured_source(config, options, known, replaced, needs_labels)


def open_configured_source(
    config: GraphConfig | None,
    options: DataOptions,
    known: Schema | None = None,
    replaced: Schema | None = None,
    needs_labels: bool = False,
) -> GraphSource:
    """`config` is the result of `detect_config`. Dense data is opened for a new graph."""
    if config is None:
        source = DenseSource(options)
        source.require_features()
        source.require_single_kind()
        return source
    if config.dump:
        return RecordDumpSource(config.dump, options, known)
    return RecordSource(config, options, known, replaced, needs_labels)
