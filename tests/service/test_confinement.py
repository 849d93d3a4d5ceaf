"""Models that misbehave fail their own job. Every file and socket that they aim at is the test's own."""

import socket
import subprocess
import sys

import psutil
import pytest
import torch
from torch import nn

from benchmarks.cluster import Cluster, eventually
from flatness.service.confinement.process import obstacle
from tests.material import refused
from tests.service.conftest import stocked, submit

pytestmark = pytest.mark.skipif(bool(obstacle()), reason=f"This machine cannot confine: {obstacle()}")


class Misbehaving(nn.Module):
    def __init__(self, how: str, path: str):
        super().__init__()
        self.how, self.path, self.head = how, path, nn.Linear(784, 10)

    def forward(self, x):
        hoard = [x]
        if self.how == "maps":
            x = x + torch.from_file(self.path, True, 1).fill_(1)
        if self.how == "reads":
            x = x + torch.from_file(self.path, False, 1)
        while self.how == "loops":
            x = x + 0
        while self.how == "allocates":
            hoard.append(torch.ones(67108864))
        while self.how == "prints":
            print(self.path, [self.path] * 1000)
        return self.head(hoard[0].flatten(1)) + x.sum() * 0


class Saving(Misbehaving):
    def forward(self, x):
        torch.save(x, self.path)
        return self.head(x.flatten(1))


@pytest.fixture(scope="module")
def strict():
    with Cluster(stall_seconds=6, job_memory_bytes=5 * 2**28).serve(workers=0) as cluster:
        cluster.add_worker()
        yield stocked(cluster)


@pytest.mark.parametrize(
    ("how", "code"),
    [
        ("saves", "forbidden_operation"),
        ("maps", "forbidden_operation"),
        ("reads", "forbidden_operation"),
        ("loops", "time_limit"),
        ("allocates", "out_of_memory"),
        ("prints", "output_limit"),
    ],
)
def test_a_misbehaving_model_fails_its_own_job_and_the_next_one_runs(strict, tmp_path, late, how, code):
    (target := tmp_path / "not-the-jobs").write_text("kept")
    torch.jit.script((Saving if how == "saves" else Misbehaving)(how, str(target))).save(tmp_path / "model.pt")
    with refused(code):
        strict.client.measure(tmp_path / "model.pt", "fashion-mnist", examples=4)
    assert target.read_text() == "kept"
    assert (
        strict.client.measure(
            late, "fashion-mnist", examples=4, measures="robust_loss", seed=sum(how.encode())
        ).robust_loss.value
        > 0
    )


def test_a_job_whose_process_keeps_dying_fails_after_three_tries(strict, late):
    job = submit(strict.client, late, examples=2000, preset="paper").id
    for attempt in (1, 2, 3):
        eventually(lambda attempt=attempt: (found := strict.client.jobs.get(job)).attempt == attempt and found.progress)
        strict.parts["worker"].descendants()[-1].kill()
    error = strict.client.jobs.wait(job).error
    assert error.code == "job_crashed"
    assert "3 times" in error.detail
    assert "signal 9" in error.detail


def test_the_child_sees_no_token_and_dies_with_its_worker(strict):
    worker = strict.add_worker("doomed", strict=1)
    processes = eventually(lambda: worker.descendants()[1:] and worker.descendants())
    for process in processes:
        assert {name for name in process.environ() if name.startswith("FLATNESS")} == {"FLATNESS_STRICT"}
        assert process.environ()["TORCH_DISABLE_NATIVE_JIT"] == "1"
    worker.kill()
    eventually(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes), 10)


ATTEMPTS = """
import os, socket, subprocess, sys, threading
from pathlib import Path
from flatness.service.confinement import process

folder, port = Path(sys.argv[1]), int(sys.argv[2])
process.isolate([folder / "job"], [folder / "scratch"])
process.keep_alone()
for name, attempt in {
    "read its file": (folder / "job").read_text,
    "write scratch": (folder / "scratch" / "new").touch,
    "start a thread": threading.Thread(target=int).start,
    "write its file": lambda: (folder / "job").write_text(""),
    "read another": (folder / "other").read_text,
    "chmod another": lambda: (folder / "other").chmod(0o777),
    "list a folder": lambda: os.listdir(folder),
    "read its parent's variables": Path(f"/proc/{os.getppid()}/environ").read_bytes,
    "signal its parent": lambda: os.kill(os.getppid(), 0),
    "connect": lambda: socket.create_connection(("127.0.0.1", port)),
    "connect by path": lambda: socket.socket(socket.AF_UNIX).connect(str(folder / "socket")),
    "fork": lambda: os.fork() or os._exit(0),
    "run a program": lambda: os.execv(sys.executable, ["python", "-V"]),
}.items():
    try:
        attempt()
        print(name)
    except PermissionError:
        pass
"""


def test_confined_code_can_do_only_what_a_job_needs(tmp_path):
    (tmp_path / "scratch").mkdir()
    for name in ("job", "other"):
        (tmp_path / name).touch()
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX) as by_path:
        by_path.bind(str(tmp_path / "socket"))
        by_path.listen()
        command = [sys.executable, "-c", "import encodings.idna\n" + ATTEMPTS, tmp_path, str(listener.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["read its file", "write scratch", "start a thread"]


NEEDS_OF_CUDA = """
import errno, os, socket, sys, threading
from pathlib import Path
from flatness.service.confinement import process

root, gpu = Path(sys.argv[1]), sys.argv[2] == "gpu"
files = process.gpu_files(root) if gpu else []
process.isolate([Path("/proc")], [*files, *[Path("/proc")] * gpu], gpu=gpu)  # as the template, and then its child
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
process.isolate([], files, gpu=gpu)
print(errno.errorcode[socket.socket(socket.AF_UNIX).connect_ex(str(root / "socket"))])
thread = f"/proc/self/task/{threading.get_native_id()}/comm"
for path, mode in {"/proc/devices": "r", thread: "w", **dict.fromkeys(sys.argv[3:], "r+")}.items():
    try:
        print(Path(open(root / path, mode).name).name)
    except PermissionError:
        pass
"""


@pytest.mark.parametrize(
    ("device", "allowed"), [("cpu", "EPERM"), ("gpu", "ENOENT devices comm nvidia-uvm dxg cuda.shm")]
)
def test_only_a_gpus_child_gets_what_cuda_needs_and_it_reaches_no_socket_either(tmp_path, device, allowed):
    (tmp_path / "dev" / "shm").mkdir(parents=True)
    files = ("dev/nvidia-uvm", "dev/dxg", "dev/shm/cuda.shm", "dev/shm/another-programs")
    for name in files:
        (tmp_path / name).touch()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "socket"))
        listener.listen()
        command = [sys.executable, "-c", NEEDS_OF_CUDA, tmp_path, device, *files]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == allowed.split()


def test_a_worker_that_cannot_confine_says_so(strict):
    worker = strict.add_worker("unconfined", confine=False)
    eventually(lambda: not all(each.confined for each in strict.client.workers()))
    assert "only an admin's own uploads" in worker.log.read_text()
