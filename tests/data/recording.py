"""Helpers that record, alter and store transitions for the data tests."""

import gymnasium
import h5py
import numpy as np
from gymnasium.spaces import Box, Dict

KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def record_episodes(env, episode_count, policy=None):
    """Return episodes under D4RL's keys, by default with random actions. Dict observations are stored as objects."""
    env.action_space.seed(0)
    transitions = []
    for seed in range(episode_count):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            action = policy(env) if policy else env.action_space.sample()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            transitions.append((observation, action, reward, next_observation, terminated, truncated))
            observation, done = next_observation, terminated or truncated
    return dict(zip(KEYS, map(np.array, zip(*transitions, strict=True)), strict=True))


def drop_keys(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def list_boundaries(dataset):
    return dataset.episode_lengths.tolist(), dataset.terminated.tolist(), dataset.truncated.tolist()


def write_hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


class CartEnv(gymnasium.Env):
    """A damped point mass that cannot be replayed. Observes (x, y, vx, vy), and is rewarded near the origin."""

    def __init__(self, offset=0.0, max_force=1.0, drag=0.0, terminate_at_goal=False):
        self.offset, self.max_force, self.drag, self.terminate_at_goal = offset, max_force, drag, terminate_at_goal
        self.observation_space = Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = Box(-max_force, max_force, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.velocity, self.goal = self.np_random.uniform(-3, 3, 2), np.zeros(2), np.zeros(2)
        return self.get_observation(), {}

    def step(self, action):
        force = np.clip(action / self.max_force, -1, 1) - self.drag * np.sin(5 * self.position)
        self.velocity = 0.7 * self.velocity + 0.3 * force
        self.move(self.position + 0.2 * self.velocity)
        reward = self.compute_reward(self.position, self.goal, {})
        return self.get_observation(), reward, self.terminate_at_goal and reward > 0, False, {}

    def move(self, position):
        self.position = position

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) <= 0.4)

    def get_observation(self):
        return np.append(self.position + self.offset, self.velocity)


class GoalCartEnv(CartEnv):
    """`CartEnv` with dict observations, random goals and an optional wall along x = `wall`."""

    def __init__(self, separate_position=False, wall=None, **arguments):
        super().__init__(**arguments)
        self.separate_position, self.wall = separate_position, wall
        dims = {"observation": 2 if separate_position else 4, "achieved_goal": 2, "desired_goal": 2}
        self.observation_space = Dict({key: Box(-np.inf, np.inf, (dim,), np.float64) for key, dim in dims.items()})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-3, 3, 2)
        return self.get_observation(), {}

    def move(self, position):
        if self.wall is None or (position[0] - self.wall) * (self.position[0] - self.wall) > 0:
            self.position = position

    def get_observation(self):
        state = super().get_observation()
        observation = state[2:] if self.separate_position else state
        return {"observation": observation, "achieved_goal": state[:2], "desired_goal": self.goal + self.offset}


def steer_to_goal(env):
    """Return a noisy proportional controller's action for a `CartEnv`."""
    cart = env.unwrapped
    action = cart.max_force * (cart.goal - cart.position) + env.action_space.sample()
    return action.clip(-cart.max_force, cart.max_force).astype(np.float32)


CART, GOAL_CART = "data_tests/Cart-v0", "data_tests/GoalCart-v0"
gymnasium.register(CART, CartEnv, max_episode_steps=40)
gymnasium.register(GOAL_CART, "recording:GoalCartEnv", max_episode_steps=40)
