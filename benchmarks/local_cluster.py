"""A Dask scheduler and one-thread workers, as processes that listen on this machine alone."""

import subprocess
import sys
from contextlib import contextmanager

from distributed import Client

_PRIVATE = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


class Cluster:
    def __init__(self, folder):
        self.folder, self.file, self.processes = folder, folder / "scheduler.json", []

    def start(self, *command):
        command = [sys.executable, "-m", "dask", *command, *_PRIVATE, "--scheduler-file", self.file]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.processes.append(subprocess.Popen(command, cwd=self.folder, **quiet))
        return self.processes[-1]

    def add_worker(self):
        flags = ["--nthreads", "1", "--no-nanny", "--memory-limit", "0", "--local-directory", "."]
        return self.start("worker", *flags)


@contextmanager
def local_cluster(folder, workers):
    cluster = Cluster(folder)
    try:
        cluster.start("scheduler", "--port", "0")
        for _ in range(workers):
            cluster.add_worker()
        with Client(scheduler_file=cluster.file, set_as_default=False, timeout=60) as client:
            client.wait_for_workers(workers, timeout=60)
            cluster.client, cluster.address = client, client.scheduler.address
            yield cluster
    finally:
        for process in cluster.processes:
            process.kill()
            process.wait()
