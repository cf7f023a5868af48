"""`autopar finetune` as 2 processes of 4 devices, killed and resumed."""

import shutil
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest

from autopar import training
from tests.support import make_mesh
from tests.training.support import (
    command,
    losses,
    make_job,
    metrics,
    plain_losses,
    saved_steps,
)

POD = ("--fake-devices", 4, "--mesh", "data=2,model=4")
# Adam divides by the gradient's size, so rounding in another order of sums grows from step to step.
CLOSE = {"rtol": 1e-3}


def by_flags(host, address):
    return ("--coordinator", address, "--num-processes", 2, "--process-id", host)


def is_saving(job, step):
    return any(job.out.glob(f"checkpoints/step_{step:08}/state/ocdbt.process_1"))


@pytest.mark.slow
def test_a_host_dies_in_a_save_and_one_host_resumes_with_the_losses_of_one_device(start, tmp_path):
    job = make_job(tmp_path, batch=3, merge=2, checkpoint_every=2, steps=100)
    pod = start(*command(job, *POD), own=lambda *_: {}, more_words=by_flags)
    pod.wait_until(lambda: is_saving(job, 4))
    pod.each[1].kill()
    pod.finish(1, -signal.SIGKILL)
    assert pod.output(0).count("another has died") == 1
    assert saved_steps(job) == [2] and "Traceback" not in pod.output(0)

    on_two_hosts, job = losses(job)[:4], replace(job, merge=1, steps=6, checkpoint_every=100)
    training.finetune(job, make_mesh(data=3))
    wanted = plain_losses(job, 6)
    np.testing.assert_allclose(on_two_hosts, wanted[:4], **CLOSE)
    np.testing.assert_allclose(losses(job), wanted, **CLOSE)


@pytest.mark.long
def test_kills_at_many_moments_change_no_loss(start, tmp_path):
    job = make_job(tmp_path, batch=4, steps=16, checkpoint_every=2)
    unbroken = replace(job, out=tmp_path / "unbroken", checkpoint_every=100)
    start(*command(unbroken, *POD)).finish()

    def kill(victims, moment, delay=0.0):
        pod = start(*command(job, *POD))
        pod.wait_until(moment)
        time.sleep(delay)
        for host in victims:
            pod.each[host].kill()
        pod.finish(None, None)

    def has_run(step):
        """Steps go on during a save, so the last run may have logged this one already."""
        before = metrics(job)
        return lambda: len(rows := metrics(job)) >= step and rows[-1] not in before

    kill([0], lambda: is_saving(job, 2))
    kill([1], has_run(3))
    kill([0, 1], lambda: is_saving(job, 6), delay=0.1)
    kill([0], lambda: 8 in saved_steps(job))  # while older checkpoints are being removed

    pod = start(*command(replace(job, checkpoint_every=100), *POD))
    pod.wait_until(has_run(9))
    pod.each[1].terminate()
    pod.finish(143, 143)
    assert saved_steps(job)[-1] == len(metrics(job))

    kill([0], (job.out / ".incomplete").exists)  # while the final model is being written
    start(*command(job, *POD)).finish()
    assert losses(job) == losses(unbroken)
    weights = [(run.out / "model.safetensors").read_bytes() for run in (job, unbroken)]
    assert weights[0] == weights[1]


@pytest.mark.long
def test_two_hosts_as_two_stages_hand_over_to_one_without_a_pipeline(start, tmp_path):
    job = make_job(tmp_path, batch=4, steps=3, eval_fraction=0.25)
    pod = start(*command(job, "--fake-devices", 2, "--mesh", "stage=2,data=2")).finish()
    assert "plain schedule over stage: 2 stages" in pod.output(0)
    training.finetune(job := replace(job, steps=5), make_mesh(data=1))
    training.finetune(alone := replace(job, out=tmp_path / "alone"), make_mesh(data=1))
    np.testing.assert_allclose(losses(job), losses(alone), **CLOSE)
    assert len(losses(job)) == 5


@pytest.mark.long
def test_one_host_hands_over_to_two_that_share_their_rows(start, tmp_path):
    job = make_job(tmp_path, batch=4, steps=2)
    training.finetune(job, make_mesh(data=4, model=2))
    job = replace(job, steps=5, memory_limit="min")
    start(*command(job, "--fake-devices", 4, "--mesh", "model=4,data=2")).finish()
    np.testing.assert_allclose(losses(job), plain_losses(job, 5), **CLOSE)

    prompt = ("--image", job.data.parent / "pictures/cat.png", "--prompt", "What is it?")
    words = ("-m", "autopar", "generate", "--model", job.out, *prompt, "--max-new-tokens", 4)
    two = start(*words, "--fake-devices", 4).finish()
    one = start(*words, "--fake-devices", 1, hosts=1).finish()
    assert one.output().strip() in two.output(0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("record", "captions.jsonl, line 2: Cannot use the picture"),
        ("seed", "--seed is 1, not 0"),
        ("out", "is not the folder that host 0 writes"),
        ("model", "There is no folder"),
    ],
)
def test_a_fault_on_one_host_stops_both(start, job, tmp_path, fault, message):
    def more_words(host, _):
        value = 1 if fault == "seed" else tmp_path / "elsewhere"
        return (f"--{fault}", value) if host == 1 and fault != "record" else ()

    if fault == "record":
        picture = job.data.parent / "pictures/cat.png"
        picture.write_bytes(picture.read_bytes()[:-500])
    pod = start(*command(job, *POD), more_words=more_words).finish(2, 2)
    assert message in pod.output(0) and message in pod.output(1)


@pytest.fixture
def small_disk(tmp_path):
    """Room for one checkpoint of the tiny model, and not for two."""
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4500k", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.long
def test_a_full_disk_stops_both_hosts_and_loses_no_checkpoint(start, job, small_disk):
    job = replace(job, out=small_disk, batch=4, checkpoint_every=1)
    pod = start(*command(job, *POD)).finish(2, 2)
    for host in (0, 1):
        assert "Cannot save step 2" in pod.output(host) and "No space left" in pod.output(host)
        assert "Traceback" not in pod.output(host)
    assert saved_steps(job) == [1]
    assert not (small_disk / "checkpoints/step_00000002").exists()
