"""Train a GTrXL policy with RLlib, save it, and record its greedy episodes. This half needs Ray.

.venv-rllib/bin/python -m examples.agent.train out/recall
"""

import json
import os
from pathlib import Path
from typing import Any

# All runs in this process. An RLlib Algorithm would start a cluster, so its parts are used instead.
os.environ |= {"RAY_ENABLE_AUTO_CONNECT": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import click
import gymnasium
import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
from ray.rllib.evaluation import RolloutWorker
from ray.rllib.utils.sgd import do_minibatch_sgd

from examples.agent.recall import CUES, LONGEST, Recall

WIDTH = 32
MODEL = {
    "use_attention": True,
    "attention_dim": WIDTH,
    "attention_memory_inference": LONGEST,
    "attention_memory_training": LONGEST,
    "attention_init_gru_gate_bias": 0.0,
    "max_seq_len": LONGEST,
    "fcnet_hiddens": [WIDTH],
}


class RecallEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (CUES + 2,))
    action_space = gymnasium.spaces.Discrete(CUES)

    def __init__(self, config: Any = None) -> None:
        self._task = Recall()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        return self._task.reset(int(self.np_random.integers(2**31))), {}

    def step(self, action: int) -> tuple[Any, ...]:
        return *self._task.step(action), False, {}


def make_worker(model: dict[str, Any]) -> Any:
    config = (
        PPOConfig()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .env_runners(num_envs_per_env_runner=16, batch_mode="complete_episodes")
        .env_runners(num_env_runners=0, rollout_fragment_length=64)
        .training(model=model, lr=2e-3, gamma=0.5, entropy_coeff=0.003, kl_coeff=0.0)
        .debugging(seed=0, log_level="ERROR")
    )
    return RolloutWorker(env_creator=RecallEnv, config=config, default_policy_class=PPOTorchPolicy)


def train(worker: Any) -> float:
    """One iteration of PPO. Returns the mean return of the episodes that it learnt from."""
    do_minibatch_sgd(worker.sample(), worker.policy_map, worker, 4, 256, ["advantages"])
    return float(np.mean([episode.episode_reward for episode in worker.get_metrics()]))


def greedy_episode(policy: Any, seed: int) -> dict[str, Any]:
    """RLlib leaves it to the caller to roll the memory."""
    task, memory = Recall(), np.zeros((LONGEST, WIDTH), np.float32)
    observation, done, actions, total = task.reset(seed), False, [], 0.0
    while not done:
        action, (state,), _ = policy.compute_single_action(observation, [memory], explore=False)
        memory = np.concatenate([memory[1:], state[None]])
        observation, reward, done = task.step(action)
        actions.append(int(action))
        total += reward
    return {"actions": actions, "return": total}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--iterations", default=12, show_default=True)
@click.option("--episodes", default=100, show_default=True)
def main(folder: Path, iterations: int, episodes: int) -> None:
    torch.set_num_threads(1)
    worker = make_worker(MODEL)
    for iteration in range(1, iterations + 1):
        click.echo(f"Iteration {iteration}: mean return {train(worker):.3f}")
    worker.get_policy().export_checkpoint(str(folder / "checkpoint"))
    played = [greedy_episode(worker.get_policy(), seed) for seed in range(episodes)]
    (folder / "episodes.json").write_text(json.dumps(played))
    assert not ray.is_initialized()


if __name__ == "__main__":
    main()
