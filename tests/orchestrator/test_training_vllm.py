import pytest

import offbeat
from tests.runs import read_lines, write_recipe

pytestmark = pytest.mark.vllm


def test_a_run_on_vllm_and_two_ranks_learns_and_passes_the_audit(ray_cluster, model_folder, tmp_path):
    rollout = {"engine": "vllm", "max_new_tokens": 48, "concurrency": 16}
    recipe = write_recipe(tmp_path, model_folder(), rollout=rollout, learner={"workers": 2}, run={"steps": 14})
    run = offbeat.train(recipe).run_dir
    metrics = read_lines(run / "metrics.jsonl")
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.15
    assert any(line["multi_version_ratio"] for line in metrics)
    audit = offbeat.audit(run, samples=0)
    assert all(finding.holds for finding in audit.findings), str(audit)
