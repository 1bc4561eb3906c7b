"""OpenTelemetry spans for calls. The standard OTEL_* variables configure the exporter."""

from typing import Any

from sageserve.errors import PreconditionError


def create_interceptor() -> Any:
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.instrumentation.grpc import aio_server_interceptor, filters
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise PreconditionError(
            '`trace` needs OpenTelemetry. In the project directory: pip install ".[trace]"'
        ) from None
    provider = TracerProvider(resource=Resource.create({"service.name": "sageserve"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return aio_server_interceptor(provider, filters.negate(filters.health_check()))
