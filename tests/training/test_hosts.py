from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from autopar import AutoparError, training

SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}


@pytest.mark.slow
def test_two_slurm_tasks_share_calls_errors_and_saves(start, tmp_path):
    def task(host, address):
        own = {"SLURM_PROCID": str(host), "SLURM_LOCALID": str(host)}
        return SLURM | own | {"JAX_COORDINATOR_ADDRESS": address}

    processes = start(Path(__file__).with_name("two_hosts.py"), tmp_path, own=task).finish()
    assert "all passed" in processes.output(0) and "all passed" in processes.output(1)


@pytest.fixture
def joined(monkeypatch):
    """The calls of `jax.distributed.initialize`, which is kept from doing anything."""
    calls = []
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    return calls


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8"},  # a batch script, outside srun
        SLURM | {"SLURM_NTASKS": "1"},
        {"KUBERNETES_SERVICE_HOST": "127.0.0.1"},
    ],
)
def test_a_lone_process_looks_for_no_cluster(joined, monkeypatch, environment):
    monkeypatch.setattr("os.environ", environment)
    training.join_hosts()
    assert not joined


def test_flags_leave_nothing_to_detect_and_loopback_stays_on_loopback(joined):
    training.join_hosts("127.0.0.1:4000", 2, 1)
    how = {"cluster_detection_method": "deactivate", "coordinator_bind_address": "127.0.0.1:4000"}
    assert joined == [(("127.0.0.1:4000", 2, 1), how)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("127.0.0.1:4000", None, 0), "also need --num-processes"),
        ((None, 2, None), "--coordinator and --process-id"),
        (("127.0.0.1:4000", 2, 2), "none has the id 2"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
    ],
)
def test_half_a_launch_is_refused(joined, given, message):
    with pytest.raises(AutoparError, match=message):
        training.join_hosts(*given)
    assert not joined


def test_a_mesh_must_use_every_device():
    with pytest.raises(AutoparError, match="data=3,model=2 has 6 devices, but JAX sees 8"):
        training.make_mesh({"data": 3, "model": 2})


@pytest.mark.parametrize("spec", [P(), P("model"), P(("model", "data")), P("data", "model")])
def test_own_rows_make_the_whole_batch(spec):
    sharding = NamedSharding(training.make_mesh({"data": 2, "model": 4}), spec)
    whole = np.arange(64, dtype=np.int32).reshape(16, 4)
    own = whole[training.own_rows(sharding, 16)]
    np.testing.assert_array_equal(training.from_own_rows(sharding, 16, {"x": own})["x"], whole)
    with pytest.raises(AutoparError, match="has 16 of the 16 rows"):
        training.from_own_rows(sharding, 16, own[1:])
