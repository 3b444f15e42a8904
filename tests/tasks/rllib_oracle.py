"""Saves RLlib policies, and the episodes that RLlib played with them.

Run by a Python that has Ray: python rllib_oracle.py FOLDER. No cluster is started.
"""

import json
import os
import sys
from pathlib import Path

# Ray would otherwise start a cluster when it liked, which opens ports and probes for a cloud.
os.environ |= {"RAY_ENABLE_AUTO_CONNECT": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import gymnasium
import numpy as np
import ray
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
from ray.rllib.evaluation import RolloutWorker

MODEL = {
    "use_attention": True,
    "attention_num_transformer_units": 2,
    "attention_dim": 16,
    "attention_num_heads": 3,
    "attention_head_dim": 4,
    "attention_position_wise_mlp_dim": 12,
    "attention_memory_inference": 5,
    "attention_memory_training": 5,
    "max_seq_len": 4,
}
VECTOR = Box(-3, 5, (3,))
PLAYED = {
    "plain": (VECTOR, Discrete(4), MODEL, {}),
    "history": (
        Dict({"z": Discrete(3), "a": VECTOR, "m": Tuple([MultiDiscrete([2, 3]), Box(0, 1, ())])}),
        Discrete(3),
        MODEL
        | {"fcnet_hiddens": [10], "post_fcnet_hiddens": [7], "fcnet_activation": "relu"}
        | {"attention_use_n_prev_actions": 2, "attention_use_n_prev_rewards": 3},
        {"clip_rewards": True},
    ),
    "continuous": (
        VECTOR,
        Box(np.float32([-2, 0]), np.float32([2, 9])),
        MODEL
        | {"fcnet_hiddens": [], "attention_use_n_prev_actions": 2}
        | {"attention_use_n_prev_rewards": 2},
        {"clip_rewards": 0.5, "observation_filter": "MeanStdFilter"},
    ),
    "choices": (Discrete(5), MultiDiscrete([3, 2]), MODEL | {"fcnet_hiddens": [8]}, {}),
    # RLlib takes any observation of this size for an Atari's memory, and scales it.
    "bytes": (
        Box(0, 255, (128,)),
        Box(-0.2, 0.2, (2,)),
        MODEL
        | {"fcnet_hiddens": [8], "fcnet_activation": "GELU", "attention_use_n_prev_rewards": 2},
        {"normalize_actions": False, "clip_actions": True},
    ),
}
ONLY_SAVED = {
    "pixels": (Box(0, 1, (10, 10, 3)), Discrete(2), MODEL, {}),
    "grid": (Dict(a=Box(0, 1, (2, 2)), b=VECTOR), Discrete(2), MODEL, {}),
    "lstm": (VECTOR, Discrete(2), {"use_lstm": True, "fcnet_hiddens": [8]}, {}),
}


class Noise(gymnasium.Env):
    """Random observations and rewards, in episodes of many lengths. `info` holds each one's log."""

    def __init__(self, config):
        self.observation_space, self.action_space = config["spaces"]
        self.random = np.random.default_rng(config.vector_index)
        self.observation_space.seed(config.vector_index)

    def reset(self, *, seed=None, options=None):
        self.left, observation = self.random.integers(2, 19), self.observation_space.sample()
        self.log = {"observations": [observation], "actions": [], "rewards": []}
        return observation, {}

    def step(self, action):
        self.left -= 1
        observation, reward = self.observation_space.sample(), self.random.normal()
        for name, value in zip(self.log, (observation, action, reward), strict=True):
            self.log[name].append(value)
        return observation, reward, self.left == 0, False, {"log": self.log}


def build(observations, actions, model, settings):
    config = (
        PPOConfig()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .environment(
            Noise, env_config={"spaces": (observations, actions)}, disable_env_checking=True
        )
        .env_runners(num_env_runners=0, num_envs_per_env_runner=3, batch_mode="complete_episodes")
        .env_runners(explore=False)
        .training(model=model, train_batch_size=90, minibatch_size=30)
        .multi_agent(policy_mapping_fn=lambda *_, **__: "default_policy")  # code in the pickle
        .debugging(seed=0, log_level="ERROR")
        .update_from_dict(settings)
    )
    worker = RolloutWorker(env_creator=Noise, config=config, default_policy_class=PPOTorchPolicy)
    with torch.no_grad():  # fresh norms, gates and heads are too tame to show a mistake
        for parameter in worker.get_policy().model.parameters():
            parameter.normal_(0, parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.7)
    return worker


def play(worker):
    worker.sample()  # gives the observation filter its statistics
    worker.get_policy().agent_connectors.in_eval()
    worker.sample()  # ends the episodes that began while those still moved
    return [
        episode["infos"][-1]["log"]
        | {"logits": episode["action_dist_inputs"], "values": episode["vf_preds"]}
        for episode in worker.sample()["default_policy"].split_by_episode()
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder = Path(sys.argv[1])
    for name, case in (PLAYED | ONLY_SAVED).items():
        worker = build(*case)
        if name in PLAYED:
            episodes = json.dumps(play(worker), default=lambda array: array.tolist())
            (folder / f"{name}.json").write_text(episodes)
        worker.get_policy().export_checkpoint(str(folder / name))
    assert not ray.is_initialized()
