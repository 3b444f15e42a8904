"""Serves a repository of the Python form on loopback, with no container and no GPU.

    make server
    python -m examples.local_server REPOSITORY

The nvidia-pytriton wheel holds a real tritonserver with the Python backend alone. It has a virtual
environment of its own, .venv-server, or the one that TXL_SERVER_VENV names.
"""

import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import click
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from txl_export import UnavailableError

_HOST = "127.0.0.1"
_START_SECONDS = 120


def find_server() -> Path:
    """The wheel's tritonserver folder."""
    home = Path(os.environ.get("TXL_SERVER_VENV") or Path(__file__).parents[1] / ".venv-server")
    for folder in home.resolve().glob("lib/*/site-packages/pytriton/tritonserver"):
        return folder
    raise UnavailableError(
        f"{home} has no tritonserver; on x86-64 Linux with glibc 2.35 or later, run: make server"
    )


@contextmanager
def serve(repository: Path, port: int = 0) -> Iterator[str]:
    """Yield the gRPC address of a server whose models are ready. Port 0 is any free one."""
    server, port = find_server(), port or _free_port()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="txl-server-")))
        _assemble_backend(server, scratch / "python")
        log = scratch / "log"
        command = [
            str(server / "bin" / "tritonserver"),
            f"--model-repository={repository}",
            f"--backend-directory={scratch}",
            f"--grpc-address={_HOST}",
            f"--grpc-port={port}",
            "--allow-http=false",
            "--allow-metrics=false",
            f"--backend-config=python,shm-region-prefix-name={scratch.name}",
        ]
        process = subprocess.Popen(
            command,
            env=_environment(server, scratch / "venv"),
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(_stop, process, scratch)
        _wait_until_ready(process, f"{_HOST}:{port}", log)
        yield f"{_HOST}:{port}"


def _assemble_backend(server: Path, backend: Path) -> None:
    """The wheel keeps a stub for each Python apart; the server wants one beside its library."""
    version = sysconfig.get_python_version()
    stub = server / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.is_file():
        raise UnavailableError(f"this tritonserver can't embed Python {version}; use 3.10 to 3.12")
    shutil.copytree(server / "backends" / "python", backend)
    Path(shutil.copy(stub, backend)).chmod(0o755)


def _environment(server: Path, folder: Path) -> dict[str, str]:
    """The stub ignores PYTHONPATH and takes the libraries of the first python3 on PATH.

    That one gets the server's NumPy 1, which the stub was built for, and then this interpreter's.
    """
    venv.create(folder, symlinks=True)
    packages = server.parents[1]
    links = next(folder.glob("lib/*/site-packages")) / "libraries.pth"
    links.write_text(f"{packages}\n{sysconfig.get_path('platlib')}\n")
    libraries = [packages / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.defpath}",
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]


def _wait_until_ready(process: "subprocess.Popen[bytes]", address: str, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        # The log comes first, so that another program on this port isn't taken for the server.
        if b"Started GRPCInferenceService" in log.read_bytes():
            with suppress(InferenceServerException), InferenceServerClient(address) as client:
                if client.is_server_ready():
                    return
        time.sleep(0.1)
    lines = log.read_text(errors="replace").splitlines() or ["it printed nothing"]
    reason = next((line for line in lines if "failed to load '" in line), lines[-1])
    raise UnavailableError(f"tritonserver didn't start: {reason[:1000]}")


def _stop(process: "subprocess.Popen[bytes]", scratch: Path) -> None:
    """Asked politely, the server would wait for every open stream to end."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for region in Path("/dev/shm").glob(f"{scratch.name}*"):
        region.unlink()


@click.command()
@click.argument("repository", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--port", default=8001, show_default=True, help="For gRPC; 0 is any free one.")
def main(repository: Path, port: int) -> None:
    """Serve REPOSITORY on 127.0.0.1 until Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), serve(repository, port) as address:
            click.echo(f"Serving on {address}")
            signal.pause()
    except UnavailableError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(error.exit_status) from error


if __name__ == "__main__":
    main()
