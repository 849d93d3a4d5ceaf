"""The process that children are forked from, so that no job waits for torch to be imported.

It confines itself first and then imports torch. It never sees a job: for each child the worker sends it fresh pipes,
which it hands on and closes. So nothing that one child does can reach the next.

    python -m worker.template PARENT SOCKET SLOT DEVICE CONFINE MEMORY
"""

import gc
import os
import socket
import sys
import traceback
from pathlib import Path

import worker
from flatness.machine import collect_rarely
from flatness.service.confinement import process
from worker.messages import AFTER_AN_EXPORT, FILES, SCRATCH


def main(parent: str, descriptor: str, slot: str, device: str, confine: str, memory: str) -> None:
    process.die_with_parent(int(parent))
    files, scratch, is_confined = Path(slot, FILES), Path(slot, SCRATCH), confine == "1"
    on_gpu = device != "cpu"
    readable = [files, *map(Path, worker.__path__)]
    writable = [scratch, *(process.gpu_files() if on_gpu else ())]
    if is_confined:
        # A child's own folder under /proc does not exist yet. Each narrows this down to that.
        process.isolate([*readable, Path("/proc")], [*writable, *[Path("/proc")] * on_gpu], gpu=on_gpu)
    collect_rarely()
    from worker import child

    gc.freeze()  # else a child's first full collection walks, and so copies, all that torch has imported
    control, template = socket.socket(fileno=int(descriptor)), os.getpid()
    while pipes := socket.recv_fds(control, 1, 3)[1]:
        pid = os.fork()
        if not pid:
            try:
                control.close()
                process.die_with_parent(template)
                # CUDA maps far more than it uses, so there the worker's watch on memory is the only limit.
                process.limit(None if on_gpu else int(memory))
                if is_confined:
                    process.isolate(readable, writable, gpu=on_gpu)
                    process.keep_alone()
                child.serve_one_job(*pipes, files=files, scratch=scratch, device=device)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for pipe in pipes:
            os.close(pipe)
        os.write(control.fileno(), b"%d\n" % pid)
        # The child's id must not be given to another process while the worker may still send it a signal.
        order = os.read(control.fileno(), 1)
        os.write(control.fileno(), b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        if order == AFTER_AN_EXPORT and not on_gpu:  # on a GPU, nothing that might start CUDA may come before a fork
            child.import_what_exports_need()
            gc.freeze()


if __name__ == "__main__":
    main(*sys.argv[1:])
