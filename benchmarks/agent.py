"""An agent's step beside RLlib's own, for one environment and for many.

python -m benchmarks.agent --rllib-python .venv-rllib/bin/python
"""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.publishing import publish, write_option
from benchmarks.workers import Peer, start_peer
from examples.agent.recall import CUES
from txl_export import Agent, export_bundle, load
from txl_export.machine.cores import default_threads
from txl_export.tasks.timing import time_steps

MODEL = {"use_attention": True}  # RLlib's default sizes
ENVIRONMENTS = (1, 16, 64)
EPISODE = 200  # steps in one request, so that the pipe to the peer takes no share of the time
PEER, BACKENDS = "RLlib 2.61", ("onnxruntime", "fused")


def measure(folder: Path, peer: Peer, environments: int, episodes: int) -> dict[str, float]:
    """Microseconds for a step of all the environments. The last values must be RLlib's."""
    shape = (EPISODE, environments, CUES + 2)
    steps = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    np.save(folder / "observations.npy", steps)
    values: dict[str, Any] = {}

    def theirs() -> None:
        values[PEER] = peer.ask(observations=str(folder / "observations.npy"))

    def ours(backend: str) -> Any:
        agent = Agent(load(folder / "bundle", backend), environments)

        def episode() -> None:
            agent.reset()
            for observations in steps:
                values[backend] = agent.act(observations).values

        return episode

    timings = time_steps([theirs, *map(ours, BACKENDS)], episodes)
    for backend in BACKENDS:
        np.testing.assert_allclose(values[backend], values[PEER], atol=1e-4, err_msg=backend)
    return {
        name: 1e3 * timing.p50_ms / EPISODE
        for name, timing in zip((PEER, *BACKENDS), timings, strict=True)
    }


@click.command(help=__doc__)
@click.option("--rllib-python", required=True, help="A Python with Ray 2.61.")
@click.option("--episodes", default=10, show_default=True)
@write_option
def main(rllib_python: str, episodes: int, write: bool) -> None:
    with tempfile.TemporaryDirectory() as name, start_peer(rllib_python, "agent_peer") as peer:
        folder = Path(name)
        peer.ask(model=MODEL, folder=str(folder / "policy"), threads=default_threads())
        export_bundle(folder / "policy", folder / "bundle")
        results = [measure(folder, peer, count, episodes) for count in ENVIRONMENTS]
    rows = [
        [name, *(f"{us[name]:,.0f} µs ({us[PEER] / us[name]:.1f}x)" for us in results)]
        for name in results[0]
    ]
    headers = [f"{count} environment{'s' * (count > 1)}" for count in ENVIRONMENTS]
    publish("agent", ["", *headers], rows, write)


if __name__ == "__main__":
    main()
