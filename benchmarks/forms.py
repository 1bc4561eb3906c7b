"""Imported forms: their rate against the plain model's, importing from live PyTorch, and explanations."""

import json
import subprocess
import sys
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks import harness
from benchmarks.breadth import measure_median_ms
from benchmarks.pressure import prepare_workload
from benchmarks.traffic import measure
from sageserve_client import Client, Nodes
from sageserve_model_store.layers.steps import StepSpec
from sageserve_model_store.model import Model
from sageserve_model_store.scaling import unscaled


def _build_variants(plain: Model) -> dict[str, Model]:
    first, last = (replace(layer, relu=False) for layer in plain.spec.layers)
    relu = StepSpec("relu")
    width = first.output_width

    def build_variant(
        first_steps: list[StepSpec], last_steps: list[StepSpec], encoder: tuple[StepSpec, ...] = ()
    ) -> Model:
        below = replace(first, steps=tuple(first_steps), input_width=width if encoder else first.input_width)
        spec = replace(plain.spec, layers=(below, replace(last, steps=tuple(last_steps))), encoder=encoder)
        rng = np.random.default_rng(0)
        weights = {
            name: np.float32(rng.standard_normal(shape) / shape[0] ** 0.5)
            for name, shape in spec.compute_shapes().items()
        }
        return Model(spec, weights | unscaled(spec.feature_width))

    return {
        "batch norm": build_variant([StepSpec("affine"), relu], []),
        "layer norm and GELU": build_variant([StepSpec("layer_norm"), StepSpec("gelu")], []),
        "ELU and a residual": build_variant([StepSpec("elu")], [StepSpec("residual")]),
        "jumping knowledge": build_variant([relu], [relu, StepSpec("jump_cat", 2 * width), StepSpec("linear", width)]),
        "an encoder": build_variant([relu], [], (StepSpec("linear", width), relu)),
    }


def benchmark_forms() -> None:
    with prepare_workload("arxiv") as (work, plain, redis):

        def measure_rate(model: Model) -> float:
            with harness.start_server(redis.url, model) as server:
                runs = [measure(server.address, "Embed", work.generate_new_requests(100, 256), 2) for _ in range(3)]
            work.verify(model, runs[-1])
            return median(run.rate for run in runs)

        full = measure_rate(plain)
        harness.report(
            "forms, share of the plain rate",
            **{name: measure_rate(model) / full for name, model in _build_variants(plain).items()},
        )


def benchmark_torch_import() -> None:
    """It imports sageserve, and so needs this version of Python, for which the peer's C++ sampler has no build."""
    script = harness.PEER_SCRIPT.with_name("torch_import.py")
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    python = harness.ensure_environment("torch", f"python={version} pytorch-cpu pytorch_geometric")
    directories = [
        directory for directory in sys.path if "site-packages" in directory or directory.startswith(str(harness.ROOT))
    ]
    errors = json.loads(subprocess.check_output([python, script, *directories]))
    assert max(errors.values()) < 1e-4, errors
    harness.report("import_torch, largest error", **errors)


def benchmark_explanations() -> None:
    for shape in harness.SHAPES:
        with (
            prepare_workload(shape) as (work, model, redis),
            harness.start_server(redis.url, model) as server,
            Client(server.address) as client,
        ):
            nodes = [Nodes(*work.generate_node_columns(1)) for _ in range(100)]
            milliseconds = measure_median_ms(lambda index, nodes=nodes: client.predict(nodes[index], explain=True), 100)
            harness.report(f"{shape}, explain", median_ms=milliseconds)
