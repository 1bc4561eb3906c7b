"""The GetInfo RPC."""

from dataclasses import asdict
from typing import Any

from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve_graph_store.timestamps import SECOND
from sageserve_kernels.blocking_hook import notify_blocking_operation
from sageserve_server.batching import Call
from sageserve_server.handlers.context import ReadContext
from sageserve_server.models import ServedModel


def handle_get_info(context: ReadContext, _: Call) -> Any:
    notify_blocking_operation()
    response = context.graph_info.build_response()
    response.model.CopyFrom(_build_model_info(context.models.promoted))
    response.limits.update(asdict(context.limits))
    response.limits.update(max_queue=context.settings.max_queue, max_streams=context.settings.max_streams)
    return response


def _build_model_info(served: ServedModel) -> Any:
    spec = served.engine.model.spec
    model = MESSAGES.ModelInfo(
        version=served.version,
        id=served.engine.model.id,
        dimension=spec.dimension,
        aggregator=spec.layers[0].aggregator,
        fanouts=[fanout or 0 for fanout in spec.fanouts],
        label_names=spec.classifier.labels if spec.classifier else (),
        multi_label=bool(spec.classifier and spec.classifier.multi_label),
        keep=spec.keep / SECOND,
        event_kinds=spec.event_kinds,
    )
    if spec.predicts_number or spec.recommends:
        model.predicts_number, model.recommends = spec.predicts_number, spec.recommends
        if spec.predicts_number:
            model.ClearField("label_names")
    return model
