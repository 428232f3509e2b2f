"""Starts a tree's API server on the CPU, sends it requests, and stops all that it started."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from processes import ROOT, python_path

OPTIONS = {
    "max-model-len": 128,
    "max-num-seqs": 4,
    "max-num-batched-tokens": 128,
    "workers": 1,
    "graph-optimization-config": json.dumps({"use_cudagraph": False}),
    "no-enable-prefix-caching": True,
}
PORTS = "port", "metrics-port", "engine-worker-queue-port", "cache-queue-port"
SILENT = {"DO_NOT_TRACK": "1", "TRACES_ENABLE": "false", "FD_TRACE": "off", "HF_HUB_OFFLINE": "1"}
# The engine detaches its workers and leaves shared memory behind. Both end with these namespaces.
CONTAINED = "unshare", "--pid", "--mount-proc", "--kill-child"
CONTAINED += "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && "$@"', "sh"
SECONDS_TO_START, SECONDS_TO_ANSWER = 300, 120

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def readme_switch():
    """The variables that the README tells the user of a FastDeploy server to export."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if "paddle_fused.fastdeploy" in block)
    return dict(re.findall(r"^export (\w+)=(\S+)", block, re.MULTILINE))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def environment(tree, folder, variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("FD_", "PADDLE_FUSED_INSTALL", "PYTHONDONTWRITEBYTECODE"))
    }
    return {
        **inherited,
        **SILENT,
        "FASTDEPLOY": str(tree),
        "PYTHONPATH": python_path(Path(__file__).parent / "on_cpu/site", tree),
        # The tree stays clean, and yet only the first server has to compile it.
        "PYTHONPYCACHEPREFIX": inherited.get("PYTHONPYCACHEPREFIX", str(folder.parent / "pycache")),
        "FD_LOG_DIR": str(folder / "log"),
        "PROMETHEUS_MULTIPROC_DIR": str(folder),
        "UPSTREAM_TRACE": "1",
        "PYTHONFAULTHANDLER": "1",
        **variables,
    }


class Server:
    """A context manager. `options` are those of the command line, and `folder` gets the logs."""

    def __init__(self, tree, folder, options, variables):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise RuntimeError("FastDeploy must run under tools/on_loopback")
        self.folder = folder
        self.options = {**OPTIONS, **dict(zip(PORTS, free_ports(len(PORTS)))), **options}
        self.environment = environment(tree, folder, variables)

    def __enter__(self):
        command = [*CONTAINED, sys.executable, "-m", "fastdeploy.entrypoints.openai.api_server"]
        for name, value in self.options.items():
            command += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        with open(self.folder / "console.log", "w") as console:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self.environment, stdout=console, stderr=console
            )
        try:
            self._wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _wait_until_healthy(self):
        deadline = time.monotonic() + SECONDS_TO_START
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return self._open("health")
            time.sleep(0.25)
        raise RuntimeError(f"the server did not start\n{self._last_words()}")

    def _open(self, path, body=None):
        url = f"http://127.0.0.1:{self.options['port']}/{path}"
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with _opener.open(request, timeout=SECONDS_TO_ANSWER) as response:
            return response.read()

    def _last_words(self):
        logs = self.folder / "console.log", *sorted(self.folder.glob("log/**/workerlog.*"))
        return "\n".join(f"{log}:\n{log.read_text()[-3000:]}" for log in logs)

    def complete(self, request):
        """The one choice of a completion, or of a chat if the request has messages."""
        path = "v1/chat/completions" if "messages" in request else "v1/completions"
        try:
            response = self._open(path, json.dumps(request).encode())
        except OSError as error:
            said = error.read() if isinstance(error, urllib.error.HTTPError) else error
            raise RuntimeError(f"{request}: {said}\n{self._last_words()}") from None
        return json.loads(response)["choices"][0]

    def all_logs(self):
        return "".join(log.read_text() for log in self.folder.glob("log/**/*") if log.is_file())

    def worker_log(self, rank=0):
        return next(self.folder.glob(f"log/**/workerlog.{rank}")).read_text()
