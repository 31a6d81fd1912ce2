"""The examples, with the real packages, and the public pieces that they use."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import hvdtrain
from tests import harness, samples

ROOT = Path(__file__).parents[1]


def printed_errors(job):
    return [float(number) for number in re.findall(r"rmse (\S+)", job.finish().stdout)]


@pytest.mark.parametrize(
    ("name", "packages"),
    [("lstm", []), ("pyg_batchnorm", ["torch_geometric"]), ("nequip_trainer", ["nequip", "torch_ema"])],
)
@pytest.mark.full
def test_an_example_gives_the_same_weights_and_metrics_alone_and_on_2_ranks(tmp_path, name, packages):
    harness.require(*packages)
    example = ROOT / f"examples/{name}.py"
    lone_job = harness.Job(None, sys.executable, example, tmp_path / "alone")
    parallel_job = harness.Job(2, sys.executable, example, tmp_path / "together")
    alone = printed_errors(lone_job)
    together = printed_errors(parallel_job)
    assert len(alone) == 5 and alone[-1] < alone[0]
    harness.assert_close(together, alone)
    harness.assert_close(load_file(tmp_path / "together"), load_file(tmp_path / "alone"))


@pytest.mark.full
def test_two_spark_executors_equal_one_process(sample_data, tmp_path, unbroken):
    harness.require("pyspark", "pyarrow", "pandas")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    (tmp_path / "c.yaml").write_text(json.dumps(samples.config(sample_data, "run")))
    command = [sys.executable, ROOT / "examples/spark.py", "c.yaml", 2]
    job = harness.Job(None, *command, cwd=tmp_path, env={"SPARK_LOCAL_IP": "127.0.0.1"}).finish()
    assert "Processes: 2" in job.stdout + job.stderr and "state='finished'" in job.stdout
    harness.assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.parametrize("ranks", [1, 3, 9])
def test_the_sampler_gives_each_sample_to_one_rank_and_resumes(monkeypatch, ranks):
    costs, by_rank = np.random.RandomState(0).randint(0, 50, 23), []
    for rank in range(ranks):
        monkeypatch.setenv("HOROVOD_RANK", str(rank))
        monkeypatch.setenv("HOROVOD_SIZE", str(ranks))
        sampler = hvdtrain.BalancedBatchSampler(costs, batch_size=5, seed=7)
        by_rank.append([(batch or [], indices.tolist()) for batch, indices in sampler.steps(sampler, epoch=2)])
        assert list(sampler) == [batch for batch, _ in by_rank[-1] if batch] and len(sampler) == len(list(sampler))
        assert [batch or [] for batch, _ in sampler.steps(sampler, 2, start=3)] == [b for b, _ in by_rank[-1][3:]]
    order = np.random.RandomState([7, 2]).permutation(23).tolist()
    for step, shares in enumerate(zip(*by_rank, strict=True)):
        assert all(indices == order[5 * step : 5 * step + 5] for _, indices in shares)
        assert sorted(index for batch, _ in shares for index in batch) == sorted(shares[0][1])
    assert step == 4
