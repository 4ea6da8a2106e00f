"""Distributed training: the group of worker processes that torchrun started, and their collective operations.

Without torchrun the cluster is this process alone, and every collective operation returns immediately. The leader is
the worker of rank 0.
"""

import atexit
import os
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np

from influence.errors import ResourceError
from influence.runtime import count_local_workers, reject_forked_process

WORKER_TIMEOUT = timedelta(hours=24)  # One worker may wait while another runs a long stage.
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address
_recent_operations: deque[Any] = deque(maxlen=4)


def _wait_for_operation(operation: Any) -> None:
    """Wait for a collective operation and keep a reference: gloo aborts if its own thread frees tensors at exit."""
    operation.wait()
    _recent_operations.append(operation)


@dataclass(frozen=True)
class Cluster:
    """This worker's view of the group. Every worker must call the collective methods in the same order."""

    rank: int = 0
    world_size: int = 1
    restarted: bool = False  # whether torchrun has restarted the workers

    @property
    def is_leader(self) -> bool:
        """Whether this worker writes the files and prints the results."""
        return self.rank == 0

    def resolve_device(self, name: str) -> str:
        """Resolve a device name. `auto` is this worker's CUDA GPU if each worker on this machine has its own.

        Args:
            name: `auto`, `cpu`, `cuda` or `cuda:N`.

        Returns:
            `cpu` or `cuda:N`.

        Raises:
            ResourceError: The GPU does not exist, or several workers would share it, which NCCL rejects.
        """
        if name == "cpu":
            return name
        import torch

        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        candidates = gpus if name in ("auto", "cuda") else [gpu for gpu in gpus if gpu == name]
        worker_count = count_local_workers() if self.world_size > 1 else 1
        if len(candidates) >= worker_count:
            return candidates[int(os.environ.get("LOCAL_RANK", 0)) % len(candidates)]
        if name == "auto":
            return "cpu"
        if candidates:
            raise ResourceError(
                f"`device` is {name!r}, so {worker_count} workers on this machine would share {', '.join(candidates)}: "
                "give auto or cpu, or start one worker per GPU"
            )
        raise ResourceError(f"`device` is {name!r}, and torch sees {len(gpus)} CUDA GPUs: give auto or cpu")

    def all_reduce_sum(self, tensor: Any) -> None:
        """Replace a tensor or a numpy array by its sum over the workers."""
        if self.world_size > 1:
            import torch.distributed

            tensor = torch.as_tensor(tensor)  # It shares an array's memory.
            if tensor.is_cuda:
                torch.cuda.set_device(tensor.device)
            _wait_for_operation(torch.distributed.all_reduce(tensor, async_op=True))

    def all_reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any worker."""
        if self.world_size == 1:
            return flag
        import torch

        true_count = torch.tensor([int(flag)])
        self.all_reduce_sum(true_count)
        return bool(true_count)

    def wait_for_workers(self) -> None:
        """Block until every worker has called this method."""
        self.all_reduce_any(True)

    def gather_arrays(self, array: np.ndarray) -> list[np.ndarray]:
        """Return every worker's 1-D array on the leader, and [] elsewhere. Arrays are sent as bytes, never pickled."""
        if self.world_size == 1:
            return [array]
        import torch
        import torch.distributed

        sizes = torch.zeros(self.world_size, dtype=torch.int64)
        sizes[self.rank] = array.nbytes
        self.all_reduce_sum(sizes)
        send_buffer = torch.zeros(max(int(sizes.max()), 1), dtype=torch.uint8)
        send_buffer.numpy()[: array.nbytes] = np.ascontiguousarray(array).view(np.uint8)
        receive_buffers = [torch.empty_like(send_buffer) for _ in range(self.world_size)] if self.is_leader else []
        _wait_for_operation(torch.distributed.gather(send_buffer, receive_buffers or None, async_op=True))
        return [
            buffer.numpy()[:size].view(array.dtype)
            for buffer, size in zip(receive_buffers, sizes.tolist(), strict=False)
        ]


SINGLE_PROCESS = Cluster()


def was_restarted() -> bool:
    """Return whether torchrun has restarted the workers after a failure, on this machine or another."""
    return _has_local_worker_failed() or join_cluster().restarted


def _has_local_worker_failed() -> bool:
    """Return whether torchrun restarted this machine's workers. Its count omits failures on other machines."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0


def _agree_on_attempt(store: Any, rank: int, world_size: int) -> int:
    """Return an attempt number that all current workers share and that no earlier attempt used.

    torchrun's key-value store survives restarts, so it may hold keys of dead workers. Each worker therefore requests
    the number under a new request id, and the leader responds to every request until all workers have acknowledged.
    """
    if rank > 0:
        request_id = store.add("requests", 1)
        attempt = int(store.get(f"response-{request_id}"))
        store.add(f"acknowledged-{attempt}", 1)
        return attempt
    attempt = store.add("attempts", 1)
    response_count = 0
    while store.add(f"acknowledged-{attempt}", 0) < world_size - 1:  # Adding 0 reads a counter.
        while response_count < store.add("requests", 0):
            response_count += 1
            store.set(f"response-{response_count}", str(attempt))
        time.sleep(0.01)
    return attempt


def _find_source_address(destination: str) -> str:
    """Return this machine's IPv4 address on the route to `destination`, or "" if that is loopback or unreachable."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((destination, 1))  # sends nothing
        address = udp_socket.getsockname()[0]
        return "" if address.startswith("127.") else address
    return ""


def _find_interface(address: str) -> str | None:
    """Return the name of the Linux network interface whose IPv4 address is `address`."""
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface without an address
                request = fcntl.ioctl(udp_socket, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))  # struct ifreq
                if socket.inet_ntoa(request[20:24]) == address:
                    return name
    return None


def _select_gloo_interface(store: Any, rank: int, world_size: int) -> None:
    """Set GLOO_SOCKET_IFNAME to the interface that reaches the other machines, if gloo's default cannot reach them.

    gloo listens on the address of the host name, which many machines resolve to loopback. On the first machine that
    also holds for MASTER_ADDR, so the route is taken from the addresses that the workers publish.
    """
    store.set(f"address-{rank}", _find_source_address(os.environ["MASTER_ADDR"]))
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux" or _find_source_address(socket.gethostname()):
        return
    for other_rank in range(world_size):
        other_address = store.get(f"address-{other_rank}").decode()
        if other_address and (interface := _find_interface(_find_source_address(other_address))):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return


def join_cluster() -> Cluster:
    """Return this process's cluster. Under torchrun, the first call initializes the process group."""
    reject_forked_process()
    return _initialize_cluster()


@cache
def _initialize_cluster() -> Cluster:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return SINGLE_PROCESS
    import torch
    import torch.distributed.nn  # If an optimizer imported it later, it would hold the group and prevent its shutdown.
    from torch import distributed

    store, rank, world_size = next(distributed.rendezvous("env://", timeout=WORKER_TIMEOUT))
    attempt = _agree_on_attempt(distributed.PrefixStore("influence", store), rank, world_size)
    # The store outlives a restart, and stale addresses in it would break the next attempt.
    store = distributed.PrefixStore(f"attempt-{attempt}", store)
    if world_size > count_local_workers():
        _select_gloo_interface(store, rank, world_size)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=WORKER_TIMEOUT)
    atexit.register(distributed.destroy_process_group)
    restarted = Cluster(rank, world_size).all_reduce_any(attempt > 1 or _has_local_worker_failed())
    return Cluster(rank, world_size, restarted)
