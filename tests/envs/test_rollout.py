import gymnasium
import numpy as np
import pytest

from diffplan import DiffplanError
from diffplan.envs.rollout import DEFAULT_TIME_LIMIT, run_episodes
from diffplan.envs.tasks import apply_options, find_task, make_env_spec


class RandomPolicy:
    def __init__(self, action_dim, scale=1.0):
        self.action_dim, self.scale = action_dim, scale

    def reset(self, seeds=None):
        self.generators = [np.random.default_rng(seed) for seed in seeds]

    def act(self, observation, goal=None, *, episodes=None):
        return self.scale * np.array([self.generators[i].uniform(-1, 1, self.action_dim) for i in episodes], np.float32)


@pytest.mark.parametrize(
    ("name", "action_dim", "time_limit"), [("hopper", 3, None), ("Pendulum-v1", 1, 2500), ("maze2d-umaze", 2, None)]
)
def test_run_episodes_matches_sequential_gymnasium_loop(name, action_dim, time_limit):
    spec, policy = make_env_spec(apply_options(find_task(name), time_limit)), RandomPolicy(action_dim)
    for episode in run_episodes(spec, policy, [5, 6, 7]):
        env, rewards, terminated, truncated = gymnasium.make(spec), [], False, False
        policy.reset([episode.seed])
        observations = [env.reset(seed=episode.seed)[0]]
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = env.step(policy.act(None, episodes=[0])[0])
            observations.append(observation)
            rewards.append(reward)
        np.testing.assert_array_equal(episode.observations, np.array(observations), strict=True)
        assert (episode.rewards.tolist(), episode.fell, len(episode.actions)) == (rewards, terminated, len(rewards))
        assert episode.success == (any(rewards) if name == "maze2d-umaze" else None)


def test_callback_precedes_each_step_of_running_episodes():
    steps = []

    def record_step(step):
        heights = [step.envs[index].unwrapped.data.qpos[1] for index in step.episodes]
        assert step.observations[:, 0].tolist() == heights
        steps.append(step)

    episodes = run_episodes(make_env_spec(find_task("hopper")), RandomPolicy(3), range(4), callback=record_step)
    assert len({len(episode.rewards) for episode in episodes}) > 1
    for index, episode in enumerate(episodes):
        actions = [step.actions[step.episodes.index(index)] for step in steps if index in step.episodes]
        np.testing.assert_array_equal(actions, episode.actions)


def test_reset_options_reach_the_environment():
    spec, options = make_env_spec(find_task("maze2d-umaze")), {"start": (3, 1), "goal": (1, 3)}
    (episode,) = run_episodes(spec, RandomPolicy(2), [0], reset_options=options)
    assert (episode.observations[0, :2].tolist(), episode.goal.tolist()) == ([3, 1], [1, 3])


def test_default_time_limit_applies_without_task_limit():
    spec = make_env_spec(find_task("Pendulum-v1").replace(time_limit=None))
    assert len(run_episodes(spec, RandomPolicy(1), [0])[0].rewards) == DEFAULT_TIME_LIMIT


@pytest.mark.parametrize(
    ("policy", "message"),
    [(RandomPolicy(1), r"shape \(2, 3\), got \(2, 1\)"), (RandomPolicy(3, np.nan), "action that is not finite")],
)
def test_invalid_actions_are_rejected_before_the_simulator(policy, message, tmp_path):
    with pytest.raises(DiffplanError, match=message):
        run_episodes(make_env_spec(find_task("hopper")), policy, [0, 1])
    assert not list(tmp_path.iterdir())
