"""Start the service, measure two epochs of one training run through it, and let the gate catch the later one."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.network import FOLDER, export

EARLY, LATE = 30, 100
CHECKPOINTS = Path("build/demo")


def main() -> None:
    early, late = (export(epoch, CHECKPOINTS) for epoch in (EARLY, LATE))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FLATNESS_")} | {
            "FLATNESS_TOKEN": secrets.token_urlsafe(),
            "FLATNESS_SERVER": f"http://127.0.0.1:{port}",
            "FLATNESS_CACHE_DIR": f"{folder}/cache",
            "FLATNESS_LOG_LEVEL": "warning",
            "FLATNESS_RETRY_SECONDS": "60",  # the first command waits for the server to start
        }

        def flatness(*arguments: object, expected: int = 0, quiet: bool = False) -> None:
            print("\n$ flatness", *arguments, flush=True)
            command, output = (
                [sys.executable, "-m", "flatness", *map(str, arguments)],
                subprocess.DEVNULL if quiet else None,
            )
            if (status := subprocess.run(command, env=environment, stdout=output).returncode) != expected:
                sys.exit(f"The demo expected exit status {expected}, and got {status}.")

        serve = [sys.executable, "-m", "flatness", "serve", "--port", str(port), "--data-dir", f"{folder}/data"]
        with subprocess.Popen(serve, env=environment, stdout=subprocess.DEVNULL) as server:
            try:
                data = ("--dataset", "fashion-mnist")
                flatness(
                    "datasets",
                    "upload",
                    "fashion-mnist",
                    os.path.relpath(FOLDER / "fashion-mnist/test.npz"),
                    quiet=True,
                )
                flatness("measure", early, *data)
                flatness("measure", late, *data)
                flatness("baselines", "set", "main", early, quiet=True)
                flatness("check", late, "--baseline", "main", *data, expected=1)
            finally:
                server.terminate()
    print(f"\nEpoch {LATE} has overfitted robustly, and its minimum is sharper. The gate caught it: exit status 1.")


if __name__ == "__main__":
    main()
