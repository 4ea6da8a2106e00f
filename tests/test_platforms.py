"""OpenMP spin waits, thread counts, forked workers, cgroup limits, file locks and torchrun restarts."""

import errno
import fcntl
import multiprocessing
import os
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import influence
from influence import distributed, runtime
from influence.distributed import SINGLE_PROCESS
from influence.errors import InputError
from influence.training.checkpoints import open_checkpoints
from tests.helpers.scenario import build_scenario, sample_queries, train_model

ROOT = Path(__file__).parents[1]
IDENTITY = {"options": {}, "data": {}}
GB = 10**9

# Prints the voluntary context switches during 200 parallel torch operations with short gaps. Spin waits cause none.
CONTEXT_SWITCH_SCRIPT = """
import resource, time, numpy, torch, lightgbm
x = torch.ones(100_000)
from influence.models.network import use_torch_threads
from influence.runtime import use_threads
with use_threads(2), use_torch_threads(torch.nn.Identity()):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(200):
        x.sin()
        sum(range(20_000))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
"""

# Saves a stage, and then the worker that is not the leader dies once. The leader meanwhile exchanges nothing, so under
# c10d it is stopped by its agent, which counts no failure.
RESTART_SCRIPT = """
import os, sys, time, numpy
from pathlib import Path
from influence.distributed import join_cluster, was_restarted
from influence.training.checkpoints import open_checkpoints
directory = Path(sys.argv[1])
cluster = join_cluster()
is_first_attempt = not (directory / "died").exists()
with open_checkpoints(directory / "run", {"options": {}, "data": {}}, was_restarted(), cluster) as checkpoints:
    state = checkpoints.load_or_compute("stage", lambda: {"first": numpy.array(is_first_attempt)})
    cluster.wait_for_workers()
    if is_first_attempt and not cluster.is_leader:
        (directory / "died").touch()
        os._exit(1)
    if is_first_attempt and sys.argv[2] == "c10d":
        time.sleep(600)
    cluster.wait_for_workers()
print(cluster.rank, os.environ["TORCHELASTIC_RESTART_COUNT"], was_restarted(), state["first"])
"""


@pytest.mark.skipif(
    sys.platform != "linux" or runtime.count_usable_cores() < 2, reason="needs GNU OpenMP and two cores"
)
def test_idle_openmp_threads_sleep_when_torch_is_imported_first():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    result = subprocess.run(
        [sys.executable, "-c", CONTEXT_SWITCH_SCRIPT], env=environment, cwd=ROOT, capture_output=True, check=True
    )
    assert int(result.stdout) > 100


def test_tree_training_limits_spin_waits_in_every_loaded_openmp_library(monkeypatch):
    from influence.models.base import Examples
    from influence.models.tabular.trees import train_trees

    library_paths = set()
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setattr(runtime, "_start_idle_openmp_threads", library_paths.add)
    values = np.arange(100, dtype=np.float32)
    train_trees(Examples(values[:, None], values // 50, np.ones(100), np.zeros(100)), 1, seed=0)
    assert library_paths == {library["filepath"] for library in threadpool_info() if library["prefix"] == "libgomp"}


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_overlapping_jobs_have_independent_thread_counts_and_restore_blas():
    default_thread_count = runtime.get_thread_count()
    second_started = threading.Event()
    first_finished = threading.Event()

    def run_second_job():
        with runtime.use_threads(7):
            second_started.set()
            assert first_finished.wait(60)
            return runtime.get_thread_count()

    original_blas_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as pool:
        with runtime.use_threads(5):
            job = pool.submit(run_second_job)
            assert second_started.wait(60)
            with runtime.use_threads(None):
                first_job_counts = runtime.get_thread_count(), get_blas_thread_counts()
        first_finished.set()
        assert (first_job_counts, job.result()) == ((5, {1}), 7)
        assert (runtime.get_thread_count(), get_blas_thread_counts()) == (default_thread_count, original_blas_counts)


def predict_probabilities(seed):
    return (
        train_model("count")
        .predict(*build_scenario().tables, queries=sample_queries(seed=seed))["probability"]
        .to_list()
    )


def test_concurrent_predictions_match_sequential_predictions():
    expected = [predict_probabilities(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(predict_probabilities, range(8))) == expected


def predict_top_rows(model, *tables):
    return model.predict(*tables, top=5).rows()


def test_a_model_can_be_sent_to_a_spawned_worker():
    expected = predict_top_rows(train_model(), *build_scenario().tables)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(predict_top_rows, (train_model(), *build_scenario().tables)).get(120) == expected


def predict_an_item():
    train_model("count").predict(*build_scenario().tables, item="i3", exclude=build_scenario().users.select("user")[:5])


def fit_count_model():
    influence.fit(*build_scenario().tables, horizon="2d", model="count")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("job", [predict_an_item, fit_count_model])
def test_forked_worker_raises_instead_of_deadlocking(job):
    predict_an_item()
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(InputError, match=r"forked.*spawn"):
        pool.apply_async(job).get(60)


@pytest.mark.parametrize(
    ("membership", "limits", "expected_cores", "expected_memory"),
    [
        ("0::/a/b", {"a/b/memory.max": GB, "a/b/cpu.max": "150000 100000"}, 2, GB),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": GB, "memory.max": 2 * GB}, 8, GB),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "500000 100000", "cpu.max": "30000 10000"}, 3, 64 * GB),
        ("0::/a", {"b/memory.max": GB, "a/child/memory.max": GB}, 8, 64 * GB),
        ("0::/a:b", {"a:b/memory.max": GB}, 8, GB),
        (
            "4:memory:/slurm/job\n3:cpuset:/other\n2:cpu,cpuacct:/a/b\n0::/",
            {
                "memory/slurm/job/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/memory.limit_in_bytes": GB,
                "cpu/a/b/cpu.cfs_quota_us": -1,
                "cpu/a/b/cpu.cfs_period_us": 100000,
                "cpu/a/cpu.cfs_quota_us": 400000,
                "cpu/a/cpu.cfs_period_us": 100000,
            },
            4,
            GB,
        ),
        ("4:memory:/docker/seen-only-by-the-host", {"memory/memory.limit_in_bytes": GB}, 8, GB),
        (None, {}, 8, 64 * GB),
    ],
)
def test_lowest_limit_of_cgroup_and_ancestors_applies(
    membership, limits, expected_cores, expected_memory, tmp_path, monkeypatch
):
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    if membership:
        (tmp_path / "membership").write_text(f"{membership}\n")
    monkeypatch.setattr(runtime, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(runtime, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 64, "SC_PHYS_PAGES": GB}.get)
    assert (runtime.count_usable_cores(), runtime.get_memory_limit()) == (expected_cores, expected_memory)


def test_concurrent_job_is_rejected_with_nfs_lock_semantics(tmp_path, monkeypatch):
    """This simulates NFS, where a directory lock excludes no other host."""
    flock = fcntl.flock

    def lock_like_nfs(file, operation):
        descriptor = file if isinstance(file, int) else file.fileno()
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise OSError(errno.EBADF, "Bad file descriptor")
            flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", lock_like_nfs)
    with open_checkpoints(tmp_path / "run", IDENTITY, False, SINGLE_PROCESS) as checkpoints:
        checkpoints.save_state("stage", {"x": np.ones(1)})
        for _ in range(2):  # a rejected job must not remove the lock file
            with pytest.raises(InputError, match="another job"):
                open_checkpoints(tmp_path / "run", IDENTITY, False, SINGLE_PROCESS).__enter__()
        assert checkpoints.load_state("stage") is not None
    assert not list(tmp_path.iterdir())


def test_lock_on_unlinked_file_is_not_acquired(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: (tmp_path / ".run.checkpoint.lock").unlink(missing_ok=True))
    with pytest.raises(InputError, match="another job"):
        open_checkpoints(tmp_path / "run", IDENTITY, False, SINGLE_PROCESS).__enter__()


def test_workers_agree_on_attempt_despite_stale_requests():
    from torch.distributed import HashStore

    store = HashStore()
    store.set_timeout(timedelta(seconds=60))
    for attempt in (1, 2, 3):
        with ThreadPoolExecutor(3) as pool:
            assert (
                list(pool.map(lambda rank: distributed._agree_on_attempt(store, rank, 3), (2, 1, 0))) == [attempt] * 3
            )
        store.add("requests", 1)  # a stale request from a terminated worker


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_two_agents_restart_and_the_leader_keeps_its_checkpoints(rendezvous, tmp_path):
    (tmp_path / "job.py").write_text(RESTART_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher_arguments = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=1",
        "--local-addr=127.0.0.1",
    ]
    launcher_arguments += [f"--rdzv-backend={rendezvous}", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    agents = []
    try:
        for node in range(2):
            role = f"--node-rank={node}" if rendezvous == "static" else f"--rdzv-conf=is_host={int(node == 0)}"
            arguments = [*launcher_arguments, role, tmp_path / "job.py", tmp_path, rendezvous]
            agents.append(subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True))
        last_lines = sorted(agent.communicate(timeout=200)[0].splitlines()[-1] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    leader_restart_count = 1 if rendezvous == "static" else 0
    assert last_lines == [f"0 {leader_restart_count} True True", "1 1 True True"]
