"""docs/churn.md, from its first block to its last, on a real PostgreSQL."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from tests.project.test_docs import extract_code_blocks
from tests.support.postgresql import find_binary_directory
from tests.support.processes import ROOT, find_free_port

PAGE = "docs/churn.md"


def test_from_a_database_to_every_score_and_a_live_answer(postgresql, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (_, tables), (_, task) = extract_code_blocks(PAGE, "toml")
    steps = [
        code if language == "sh" else f"cat >> graph.toml <<'END'\n{code}END\n"
        for language, code in extract_code_blocks(PAGE, "sh|toml")
        if code != tables
    ]
    # If the server exits, the guide's loop that waits for it ends too.
    script = "set -e; trap 'kill $!' EXIT\n" + "".join(steps).replace("do sleep", "do kill -0 $!; sleep")
    # The server counts calls in the background, so the report is polled.
    script = re.sub(r"(?m)^sageserve drift .*$", r"until \g<0> | grep Predict; do kill -0 $!; sleep 1; done", script)
    script = script.replace("8080", str(find_free_port())).replace("9090", str(find_free_port()))
    settings = {
        "PATH": os.pathsep.join(map(str, [Path(sys.executable).parent, os.environ["PATH"], find_binary_directory()])),
        "SAGESERVE_DATABASE": postgresql.create_database(),
        "SAGESERVE_PORT": str(port := find_free_port()),
        "SAGESERVE_SERVER": f"127.0.0.1:{port}",
        "SAGESERVE_EPOCHS": "2",
    }
    result = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr
    assert tomllib.loads((tmp_path / "graph.toml").read_text()) == tomllib.loads(tables + task)

    model_auc, baseline_auc = map(float, re.findall(r"(?:Model|Features only) +(?:[\d.]+ +){3}([\d.]+)", result.stdout))
    assert model_auc > 0.8 > baseline_auc
    scores = pd.read_csv(tmp_path / "scores.csv", index_col="id")
    assert sorted(scores.index) == sorted(f"customer:{number}" for number in range(1, 1001))
    ((_, shown),) = extract_code_blocks(PAGE, "csv")
    assert shown.splitlines()[0] == (tmp_path / "scores.csv").read_text().splitlines()[0]
    before, after = (
        json.JSONDecoder().raw_decode(result.stdout, match.start())[0]["predictions"][0]
        for match in re.finditer(r'\{"predictions"', result.stdout)
    )
    assert before["probabilities"][1] == pytest.approx(scores["p(true)"][before["id"]], abs=1e-5)
    assert after["probabilities"][1] < before["probabilities"][1] - 0.1
    assert "Predict probability" in result.stdout
