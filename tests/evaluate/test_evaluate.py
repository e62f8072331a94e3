import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from evaluation_helpers import record_jobs  # noqa: F401 - the fixture `jobs`

import diffplan
from diffplan import DiffplanError
from diffplan.envs.tasks import find_task, make_env
from diffplan.evaluate import evaluate
from diffplan.evaluate.config import EvaluationConfig
from diffplan.evaluate.methods import wrap_agent
from diffplan.evaluate.rollout.cache import open_episode_cache
from diffplan.evaluate.rollout.runner import EpisodeRunner, EvaluationRequest
from diffplan.planner.checkpoint import PRETRAINED_CHECKPOINTS
from diffplan.utils.pools import LocalPool

GRADIENT_RULES = ("pdg", "dcg", "diffuser", "dps", "drgd")
# Low enough for another processor's rounding, which can decide whether an episode terminates.
MIN_SCORES = {
    "hopper-medium": {"none": 35, "actor": 95, "cfg": 75, **dict.fromkeys(GRADIENT_RULES, 85)},
    "walker2d-medium": {"none": 35, "actor": 40, "cfg": 40, **dict.fromkeys(GRADIENT_RULES, 65), "pdg": 55},
    "halfcheetah-medium": {"none": 34, "actor": 53, "cfg": 39, **dict.fromkeys(GRADIENT_RULES, 51)},
    "hopper-medium-long": {"none": 40, "pdg": 85, "dcg": 85},
    "walker2d-medium-long": {"none": 45, "pdg": 72, "dcg": 72},
    "halfcheetah-medium-long": {"none": 36, "pdg": 48, "dcg": 48},
    "maze2d-umaze": dict.fromkeys(("none", "pdg", "dcg"), 155),
    "maze2d-medium": dict.fromkeys(("none", "pdg", "dcg"), 163),
    "maze2d-large": dict.fromkeys(("none", "pdg", "dcg"), 212),
    "pointmaze-giant-stitch": {"none": 90, "pdg": 90, "dcg": 90},
    "antmaze-large-diverse": {"dcg": 70},
}


@pytest.mark.parametrize("replan_every", [1, 3])
def test_evaluate_matches_plain_gymnasium_loop(tiny_run, replan_every):
    result = evaluate(tiny_run, episodes=3, seed=5, workers=1, replan_every=replan_every)
    planner, env = diffplan.load(tiny_run).make_policy().planner, make_env(find_task("hopper"))
    for seed, episode_return, discounted_return in zip((5, 6, 7), result.returns, result.realised, strict=True):
        observation, generator = env.reset(seed=seed)[0], np.random.default_rng([seed, 1])
        rewards, terminated = [], False
        while not terminated:
            if len(rewards) % replan_every == 0:
                noise = generator.standard_normal((1, *planner.noise_shape), np.float32)
                plan = planner(observation[None].astype(np.float32), noise)[0]
            observation, reward, terminated, *_ = env.step(plan[len(rewards) % replan_every, 11:])
            rewards.append(reward)
        assert episode_return == pytest.approx(sum(rewards), abs=1e-9)
        assert discounted_return == pytest.approx(np.polynomial.polynomial.polyval(0.997, rewards))
    assert result.score == pytest.approx(100 * (np.mean(result.returns) + 20.272305) / (3234.3 + 20.272305))
    assert result.termination_count == 3


def test_episode_depends_on_its_seed_alone(cli):
    expected = cli.run_json("evaluate", "hopper-medium", "--episodes", 5, "--workers", 2)["returns"][3:4]
    assert evaluate("hopper-medium", episodes=1, seed=3, workers=1).returns == expected
    assert evaluate("hopper-medium", episodes=1, seed=3, workers=1, physics="gymnasium").returns != expected


def select_over_batch(x, step):
    denoised = step.denoise(x)
    return x, denoised[step.value(denoised).argmax(dim=0, keepdim=True)].expand_as(x)


def add_torch_noise(x, step):
    return x, step.denoise(x) + 0.3 * torch.randn_like(x)


@diffplan.rule(noise_draws=1)
def add_declared_noise(x, step):
    return x, step.denoise(x) + 0.3 * step.draw_noise()


@pytest.mark.parametrize("rule", [select_over_batch, add_torch_noise, add_declared_noise])
def test_episode_of_custom_rule_depends_on_its_seed_alone(tiny_run, rule):
    options = {"workers": 1, "steps": 1, "candidates": 2}
    batched = evaluate(tiny_run, rule, episodes=3, **options).returns
    assert evaluate(tiny_run, rule, episodes=1, seed=1, **options).returns == pytest.approx(batched[1:2], rel=1e-5)


@pytest.mark.parametrize(("name", "rule"), [(n, rule) for n in PRETRAINED_CHECKPOINTS for rule in MIN_SCORES[n]])
def test_pretrained_planner_reaches_min_score(name, rule):
    assert evaluate(name, rule, episodes=12, seed=777_000, workers=1).score >= MIN_SCORES[name][rule]


@pytest.mark.parametrize("guidance", ["dcg", "actor"])
def test_worker_runs_job_without_torch(tiny_run, jobs, guidance):
    evaluate(tiny_run, guidance, episodes=1, workers=1)
    script = (
        "import pickle, sys; from diffplan.evaluate.rollout.worker import run_job;"
        "output = run_job((0, pickle.load(sys.stdin.buffer)));"
        "assert output.results and not output.error and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(jobs[0]), check=True)


def test_evaluate_accepts_user_policy(tiny_run):
    evaluation = evaluate(tiny_run, diffplan.policy(lambda observations: np.zeros((1, 3))), episodes=1, workers=1)
    env, expected, terminated = make_env(find_task("hopper")), 0, False
    env.reset(seed=0)
    while not terminated:
        _, reward, terminated, *_ = env.step(np.zeros(3))
        expected += reward
    assert evaluation.returns == pytest.approx([expected])
    assert (evaluation.sampler_config, evaluation.promised, evaluation.backend) == (None, [None], "python")


def test_tuning_trials_share_batch_without_affecting_each_other(tiny_run, jobs):
    planner = diffplan.load(tiny_run, "pdg", shape="sigma2", candidates=2, clip=False)
    method = wrap_agent(planner, EvaluationConfig())

    def run_trials(*scales):
        jobs.clear()
        requests = [EvaluationRequest(method, planner.settings.replace(scale=x), range(4, 5), True) for x in scales]
        with open_episode_cache(None) as cache:
            return [
                result.episode_return for (result,) in EpisodeRunner(LocalPool(1), cache).run_requests("", requests)
            ]

    expected = [*run_trials(0.1), *run_trials(3)]
    assert expected[0] != expected[1]
    assert run_trials(0.1, 3) == expected
    assert len(jobs) == 1
    assert run_trials(0.1, 3, 1e38) == [*expected, -np.inf]


def test_metric_receives_executed_episode(tiny_run):
    metrics = {"total": lambda episode: episode.rewards.sum(), "steps": lambda episode: len(episode.actions)}
    result = evaluate(tiny_run, episodes=3, workers=1, steps=1, metric=metrics)
    assert result.metrics == {"total": result.returns, "steps": result.steps}
    for metric, message in ((lambda episode: episode.rewards, "one finite number"), (lambda episode: 1 / 0, "line")):
        with pytest.raises(DiffplanError, match=message):
            evaluate(tiny_run, episodes=1, workers=1, steps=1, metric=metric)


@pytest.mark.parametrize("options", [{"seed": 1.5}, {"episodes": True}, {"any_goal": "false"}, {"wandb": "false"}])
def test_evaluate_rejects_wrong_type_before_any_episode(tiny_run, jobs, options):
    with pytest.raises(DiffplanError, match=next(iter(options))):
        evaluate(tiny_run, workers=1, **options)
    assert not jobs


def test_evaluate_rejects_settings_for_loaded_planner(tiny_run):
    with pytest.raises(DiffplanError, match="pass them to load"):
        evaluate(diffplan.load(tiny_run), scale=1)


def test_package_lists_public_api():
    assert {"load", "rule", "evaluate", "study", "train"} <= set(dir(diffplan))
    assert all(hasattr(package, name) for package in (diffplan, diffplan.evaluate) for name in dir(package))
