"""A pair of gloo ranks over loopback, which a test module shares, since starting them takes seconds.

    def test_something(two_ranks):
        two_ranks.run(scenario, *arguments)    # a module-level function, called on both ranks

A scenario must undo its patches, because the next scenario runs in the same processes.
"""

import multiprocessing
import os
import socket
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from datetime import timedelta
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

RANKS = 2
_TIMEOUT = timedelta(minutes=5)


@cache
def cpu_mesh():
    """Within a scenario, the mesh of both ranks."""
    return init_device_mesh("cpu", (RANKS,))


def _join_group(rank, store):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), _TIMEOUT, RANKS, rank)


def _run_scenario(scenario, arguments):
    torch.manual_seed(0)
    scenario(*arguments)
    dist.barrier()


class Ranks:
    def __init__(self, tmp_path_factory):
        self._new_folder = tmp_path_factory.mktemp
        self._pools, self._pids = [], []

    def run(self, scenario, *arguments):
        """Raises the first error of either rank. The next scenario then gets a new pair."""
        try:
            if not self._pools:
                self._start()
            self._finish([pool.submit(_run_scenario, scenario, arguments) for pool in self._pools])
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Kills the ranks, since one may be waiting in a collective for the other."""
        for process in multiprocessing.active_children():
            if process.pid in self._pids:
                process.kill()
        for pool in self._pools:
            pool.shutdown()
        self._pools, self._pids = [], []

    def _start(self):
        store = self._new_folder("ranks") / "store"
        self._pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(RANKS)]
        self._pids = [pid.result() for pid in [pool.submit(os.getpid) for pool in self._pools]]
        self._finish([pool.submit(_join_group, rank, store) for rank, pool in enumerate(self._pools)])

    @staticmethod
    def _finish(futures):
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()
