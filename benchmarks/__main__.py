"""usage: python -m benchmarks [PART ...]"""

import os
import sys

from benchmarks import (
    breadth,
    caches,
    chart,
    convergence,
    drift,
    forms,
    harness,
    headline,
    http_calls,
    predictions,
    pressure,
    ray_export,
    soak,
    streams,
    tasks,
    training,
    typed,
    typed_sizes,
    writes,
)

PARTS = {
    "load": writes.benchmark_load,
    "headline": headline.compare_with_peer,
    "typed": typed.compare_with_peer,
    "timed-stream": typed.benchmark_timed_stream,
    "timed-hub": typed.benchmark_timed_hub,
    "recommend": typed.benchmark_recommendations,
    "export-predictions": predictions.benchmark_prediction_export,
    "stream": streams.benchmark_streams,
    "http": http_calls.benchmark_http,
    "caches": caches.benchmark_cache_sizes,
    "curve": caches.benchmark_cache_curve,
    "rollout": caches.benchmark_rollout,
    "large-export": caches.benchmark_large_export,
    "churn": pressure.benchmark_under_updates,
    "cold": pressure.benchmark_cold_and_small_caches,
    "stalls": pressure.benchmark_stalls,
    "overload": pressure.benchmark_overload,
    "workers": pressure.benchmark_workers_and_metrics,
    "drift": drift.benchmark_drift_metrics,
    "updates": writes.benchmark_updates,
    "hub": writes.benchmark_hubs,
    "models": breadth.benchmark_models,
    "forms": forms.benchmark_forms,
    "import-torch": forms.benchmark_torch_import,
    "explain": forms.benchmark_explanations,
    "stores": breadth.benchmark_stores,
    "graphs": breadth.benchmark_graphs,
    "clients": breadth.benchmark_clients,
    "search": breadth.benchmark_search,
    "export": breadth.benchmark_export,
    "ray-export": ray_export.run_isolated("ray-export", ray_export.benchmark_scaling),
    "commands": breadth.benchmark_commands,
    "training": training.benchmark_speed,
    "time-to-accuracy": convergence.benchmark_time_to_accuracy,
    "memory": training.benchmark_memory,
    "variants": training.benchmark_variants,
}
ONLY_WHEN_NAMED = {
    "accuracy": training.benchmark_accuracy,
    "tasks": tasks.benchmark_label_tasks,
    "movielens": tasks.benchmark_movielens,
    "next-items": tasks.benchmark_next_items,
    "alignment": training.benchmark_alignment,
    "five-million": caches.benchmark_five_million,
    "typed-sizes": typed_sizes.benchmark_sizes,
    "ray-five-million": ray_export.run_isolated("ray-five-million", ray_export.benchmark_task_memory),
    "within-memory": convergence.benchmark_memory_budget,
    "soak": soak.run_soak,
    "typed-soak": soak.run_typed_soak,
    "chart": chart.draw_chart,
}

if unknown := set(sys.argv[1:]) - {*PARTS, *ONLY_WHEN_NAMED}:
    sys.exit(f"There is no part named {min(unknown)}. Parts: {', '.join(PARTS | ONLY_WHEN_NAMED)}.")
harness.WORK_DIRECTORY.mkdir(exist_ok=True)
os.sched_setaffinity(0, harness.CORES[1:])
for name in sys.argv[1:] or PARTS:
    (PARTS | ONLY_WHEN_NAMED)[name]()
