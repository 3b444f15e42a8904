"""GTrXL policies, against the episodes that RLlib played with them."""

import json
import shutil
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from examples.agent.play import main as play_example
from tests.bundles import tiny_bundle
from tests.cli.running import document, run
from tests.tasks.oracles import BACKENDS, agent_bundle, policy, recorded, run_in
from txl_export import Agent, InputError, Predictor, load, load_checkpoint
from txl_export.tensorrt.target import builder_installed


def batched(values):
    """As Gymnasium's vector environments batch them. The only ragged lists here are tuples."""
    first = values[0]
    if isinstance(first, dict):
        return {key: batched([value[key] for value in values]) for key in first}
    if isinstance(first, list) and isinstance(first[0], list):
        return tuple(batched(part) for part in zip(*values, strict=True))
    return np.array(values)


def timeline(episodes):
    """One environment's steps. The reward before a first step is the last episode's."""
    steps, reward = [], 0.0
    for episode in episodes:
        for t, value in enumerate(episode["values"]):
            wanted = (episode["actions"][t], episode["logits"][t], value)
            steps.append((t == 0, episode["observations"][t], reward, *wanted))
            reward = episode["rewards"][t]
    return steps


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["plain", "history", "continuous", "choices", "bytes"])
def test_environments_that_reset_alone_match(name, backend):
    episodes = recorded(policy(name))
    assert max(len(episode["values"]) for episode in episodes) > 10  # twice the memory
    agent = Agent(load(agent_bundle(name), backend), environments=3)
    orders = (episodes, episodes[::-1], episodes[3:] + episodes[:3])
    for rows in zip(*map(timeline, orders), strict=True):
        starting, observations, rewards, *wanted = zip(*rows, strict=True)
        agent.reset(starting)
        for ours, theirs in zip(agent.act(batched(observations), rewards), wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert "ray" not in sys.modules


@pytest.mark.parametrize("backend", BACKENDS)
def test_whole_episodes_match_in_ragged_segments(backend):
    episodes = recorded(policy("plain"))
    model = Predictor(load(agent_bundle("plain"), backend, segment_len=7))
    for result, episode in zip(
        model.run(episode["observations"][:-1] for episode in episodes), episodes, strict=True
    ):
        theirs = np.column_stack([episode["logits"], episode["values"]])
        np.testing.assert_allclose(result.outputs, theirs, atol=1e-4, rtol=0)


def test_samples_follow_the_policy():
    choices = Agent(load(agent_bundle("plain")), 2000, sample=True, seed=0).act(np.ones((2000, 3)))
    powers = np.exp(choices.logits[0])
    shares = np.bincount(choices.actions, minlength=4) / 2000
    np.testing.assert_allclose(shares, powers / powers.sum(), atol=0.04)

    agent = Agent(load(agent_bundle("continuous")), 2000, sample=True, seed=0)
    actions, logits, _ = agent.act(np.ones((2000, 3)))
    (mean, log_deviation), low, high = logits[0].reshape(2, 2), np.array([-2, 0]), np.array([2, 9])
    samples = np.random.default_rng(1).normal(mean, np.exp(log_deviation), (20_000, 2))
    theirs = low + (samples.clip(-1, 1) + 1) / 2 * (high - low)
    np.testing.assert_allclose(actions.mean(axis=0), theirs.mean(axis=0), atol=0.3)
    np.testing.assert_allclose(actions.std(axis=0), theirs.std(axis=0), atol=0.3)


@pytest.mark.parametrize(
    ("observations", "rewards", "cause"),
    [
        (np.ones(3), [0, 0], r"shape \[3\]; give numbers of shape \[2, 3\]"),
        ([[1, 2, 3], [1]], [0, 0], "give numbers"),
        (np.full((2, 3), np.nan), [0, 0], "observations hold NaN"),
        (np.ones((2, 3)), None, "reads its rewards"),
        (np.ones((2, 3)), [0], "the rewards are"),
        (np.ones((2, 3)), [0, np.inf], "rewards hold NaN or infinity"),
    ],
)
def test_bad_input_changes_nothing(observations, rewards, cause):
    model, good = load(agent_bundle("continuous")), np.arange(6).reshape(2, 3)
    disturbed, calm = Agent(model, 2), Agent(model, 2)
    for agent in (disturbed, calm):
        agent.act(good)
    with pytest.raises(InputError, match=cause):
        disturbed.act(observations, rewards)
    np.testing.assert_array_equal(disturbed.act(good, [1, 0]).logits, calm.act(good, [1, 0]).logits)


def test_other_mistakes_are_named():
    agent = Agent(load(agent_bundle("choices")), 2)
    with pytest.raises(InputError, match="observation 5 is outside"):
        agent.act([0, 5])
    for which in ([True], 2, [0, 1], [0.0, 1.0]):
        with pytest.raises(InputError, match=r"give booleans of shape \[2\]|from 0 to 1"):
            agent.reset(which)
    with pytest.raises(InputError, match="lack the part 'a'"):
        Agent(load(agent_bundle("history"))).act({"z": [0]})
    with pytest.raises(InputError, match="is not an agent"):
        Agent(load(tiny_bundle()[0]))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("pixels", "VisionNetwork"), ("grid", "ComplexInputNetwork"), ("lstm", "an LSTM")],
)
def test_encoders_that_we_lack_are_refused_by_name(name, cause):
    with pytest.raises(InputError, match=cause):
        load_checkpoint(policy(name))


def test_an_algorithms_folder_leads_to_its_policy(tmp_path):
    (tmp_path / "rllib_checkpoint.json").write_text(json.dumps({"type": "Algorithm"}))
    with pytest.raises(InputError, match="old API stack"):
        load_checkpoint(tmp_path)
    shutil.copytree(policy("plain"), tmp_path / "policies" / "default_policy")
    assert load_checkpoint(tmp_path).fingerprint() == load_checkpoint(policy("plain")).fingerprint()
    shutil.copytree(policy("choices"), tmp_path / "policies" / "rival")
    with pytest.raises(InputError, match="holds 2 policies; name one"):
        load_checkpoint(tmp_path)


def test_the_other_commands_take_it(tmp_path):
    folder = agent_bundle("history").folder
    assert document("parity", folder)["passed"]
    run("bench", folder, "--steps", 2)
    run("package", folder, "-o", tmp_path / "repository")
    if builder_installed():
        run("build", folder, "-o", tmp_path / "engine")


def test_the_example_gets_rllibs_actions_and_return(tmp_path):
    run_in("rllib", "-m", "examples.agent.train", tmp_path, "--iterations", 2, "--episodes", 20)
    result = CliRunner().invoke(play_example, [str(tmp_path)], catch_exceptions=False)
    assert result.output.startswith("20 of 20 episodes")
    assert result.exit_code == 0
