"""Export the trained policy, and replay RLlib's episodes without Ray, eight at a time.

python -m examples.agent.play out/recall
"""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np

import txl_export
from examples.agent.recall import CUES, Recall


def play(agent: txl_export.Agent, count: int) -> list[dict[str, Any]]:
    """Episode n has seed n. An environment takes the next seed as soon as its episode ends."""
    tasks = [Recall() for _ in range(agent.environments)]
    seeds = list(range(len(tasks)))
    observations = [task.reset(seed) for task, seed in zip(tasks, seeds, strict=True)]
    episodes: list[dict[str, Any]] = [{"actions": [], "return": 0.0} for _ in tasks]
    while min(seeds) < count:
        for row, action in enumerate(agent.act(observations).actions.tolist()):
            observations[row], reward, done = tasks[row].step(action)
            episodes[seeds[row]]["actions"].append(action)
            episodes[seeds[row]]["return"] += reward
            if done:
                seeds[row] = len(episodes)
                episodes.append({"actions": [], "return": 0.0})
                observations[row] = tasks[row].reset(seeds[row])
                agent.reset(row)
    return episodes[:count]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
def main(folder: Path) -> None:
    bundle = txl_export.export_bundle(folder / "checkpoint", folder / "bundle", force=True).bundle
    theirs = json.loads((folder / "episodes.json").read_text())
    ours = play(txl_export.Agent(txl_export.load(bundle), environments=8), len(theirs))
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    ours_mean, theirs_mean = (np.mean([e["return"] for e in each]) for each in (ours, theirs))
    click.echo(f"{same} of {len(theirs)} episodes have RLlib's actions and return.")
    click.echo(
        f"Mean return: {ours_mean:.3f} here, {theirs_mean:.3f} in RLlib, {1 / CUES} by chance."
    )
    if same < len(theirs):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
