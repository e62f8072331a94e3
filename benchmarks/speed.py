"""Measure speed as ratios within one run, on an idle machine, and print Markdown."""

import argparse
import inspect
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch
from uuid import uuid4

os.environ.update(TQDM_DISABLE="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
os.environ.pop("OMP_NUM_THREADS", None)  # it would limit the peers

import h5py
import mujoco
import numpy as np
import tomli_w
import torch
from simulated_pool import SimulatedPool
from timing import (
    CORE_COUNT,
    describe_processor,
    format_ratio,
    format_seconds,
    measure_interleaved,
    measure_median,
    print_table,
    run_command,
    select_size,
    time_call,
    time_calls,
    time_command,
)

import diffplan
from diffplan.envs.goals import get_goal
from diffplan.envs.rollout import Episode, run_episodes
from diffplan.envs.tasks import find_task, make_env, make_env_spec
from diffplan.evaluate import compare, evaluate, resources
from diffplan.guidance.rules import RULES
from diffplan.planner.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from diffplan.planner.model import Model
from diffplan.study import study
from diffplan.train import train
from diffplan.train.builder import build_model_config, build_training
from diffplan.train.threads import use_torch_threads
from diffplan.train.training import load_dataset_and_config
from diffplan.utils.pools import LocalPool
from diffplan.utils.progress import logger

type Rows = Iterator[list[str]]

LOCOMOTION_PLANNERS = select_size(("hopper-medium", "walker2d-medium", "halfcheetah-medium"), ("halfcheetah-medium",))
MAZE_PLANNERS = select_size(("maze2d-umaze", "maze2d-medium", "maze2d-large"), ("maze2d-umaze",))
MIXER_BACKBONE = f"{Path(__file__).resolve().parents[1] / 'examples' / 'custom_networks.py'}:Mixer"
SECTIONS: dict[str, Callable[[], None]] = {}


def register_section(name: str, *header: str) -> Callable[[Callable[[], Rows]], Callable[[], Rows]]:
    """Register a generator of table rows. Its docstring is printed above the table."""

    def register(generate_rows: Callable[[], Rows]) -> Callable[[], Rows]:
        def print_section() -> None:
            print(f"\n## {name}\n\n{inspect.getdoc(generate_rows)}")
            print_table(header, generate_rows())

        SECTIONS[name] = print_section
        return generate_rows

    return register


def make_random_dataset(transition_count: int, observation_dim: int = 17, action_dim: int = 6) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    observations = generator.standard_normal((transition_count + 1, observation_dim), np.float32)
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": generator.random((transition_count, action_dim), np.float32),
        "rewards": generator.random(transition_count, np.float32),
        "terminals": np.arange(transition_count) % 700 == 699,
    }


def write_random_dataset(transition_count: int, *dims: int) -> str:
    np.savez(path := f"{uuid4().hex}.npz", **make_random_dataset(transition_count, *dims))
    return path


def write_study(**values: Any) -> str:
    Path(path := f"{uuid4().hex}.toml").write_text(tomli_w.dumps(values))
    return path


def get_start_and_goal(planner: diffplan.Planner) -> tuple[np.ndarray, np.ndarray | None]:
    env = make_env(planner.checkpoint.metadata.task)
    return env.reset(seed=0)[0], get_goal(env)


def make_hopper_checkpoint(**overrides: Any) -> Checkpoint:
    """Return a Hopper checkpoint with random weights, for the training config with `overrides`."""
    dataset, config = load_dataset_and_config(
        make_random_dataset(2000, 11, 3), None, {"task": "hopper", "trust_rows": True, **overrides}
    )
    hopper, model = read_checkpoint("hopper-medium"), Model(build_model_config(dataset, config)).requires_grad_(False)
    return Checkpoint("random", model.eval(), hopper.metadata.replace(sampler_config=config.sampler_config, presets={}))


def describe_job(planner: diffplan.Planner) -> str:
    return f"{planner.spec.horizon} × {planner.settings.candidates} × {planner.settings.steps}"


@register_section(
    "decision",
    "Planner",
    "Job",
    "Median",
    "p99 / median",
    "Load and first call",
    "Diffuser",
    "Ratio",
    "DiffuserLite-R2",
    "Ratio",
)
def measure_latency() -> Rows:
    """One `act` under DCG on one core; the peers get all cores. A job is horizon × candidates × denoising steps.
    Most of each ratio comes from a smaller job and smaller networks: Diffuser's is 32 × 64 × 20 with two gradients
    a step (horizon 4 for HalfCheetah), and DiffuserLite-R2 runs three transformers once each, with no gradient.
    """
    from peer import build_diffuser, build_diffuserlite_r2

    for name in LOCOMOTION_PLANNERS:
        planner = diffplan.load(name)
        observation, _ = get_start_and_goal(planner)
        dims, task = (planner.spec.observation_dim, planner.spec.action_dim), planner.checkpoint.metadata.task.name
        peers = build_diffuser(task, *dims, sampling_steps=select_size(20, 1)), build_diffuserlite_r2(*dims)
        peer_medians = [measure_median(partial(peer, observation), min_count=2) for peer in peers]
        for label in (name, f"{name}-long"):
            start_time = time.perf_counter()
            (planner := diffplan.load(label)).act(observation)
            startup_seconds = time.perf_counter() - start_time
            median, p99 = np.quantile(time_calls(partial(planner.act, observation), 2), [0.5, 0.99])
            cells = [
                label,
                describe_job(planner),
                format_seconds(median),
                f"{p99 / median:.1f}",
                format_seconds(startup_seconds),
            ]
            yield cells + [
                cell for peer in peer_medians for cell in (format_seconds(peer), format_ratio(peer / median))
            ]


@register_section("same_job", "Cores", "First decision", "Later decision", "First / later", "Plain torch", "Ratio")
def measure_same_job() -> Rows:
    """`--recipe diffuser` under `--guidance diffuser` on Hopper, against the `diffusers` package's Diffuser pipeline.
    The jobs are equal: both networks at their released sizes with random weights, horizon 32, 64 candidates,
    20 steps, and two gradients a step. The peer computes and discards those of the last two steps; we skip them.
    """
    from peer import build_diffuser

    checkpoint, step_count = make_hopper_checkpoint(recipe="diffuser"), select_size(20, 3)
    peer = build_diffuser("hopper", 11, 3, step_count)
    for core_count in select_size(sorted({CORE_COUNT, 1}, reverse=True), [1]):
        with use_torch_threads(core_count):
            act = partial(diffplan.Planner(checkpoint, "diffuser", steps=step_count).act, observation := np.zeros(11))
            first = time_call(act)
            rounds = [[time_call(act), time_call(partial(peer, observation))] for _ in range(select_size(3, 1))]
        later, plain = np.median(rounds, axis=0)
        cells = format_seconds(first), format_seconds(later), format_ratio(first / later)
        yield [str(core_count), *cells, format_seconds(plain), format_ratio(plain / later)]


@register_section("maze", "Planner", "Job", "One plan", "Diffuser", "Ratio")
def measure_maze_latency() -> Rows:
    """One plan to the goal on one core, against Diffuser on all cores. Its job is one unguided plan with larger
    networks: 128 × 1 × 64 in the U-maze, 256 × 1 × 256 in the medium maze, and 384 × 1 × 256 in the large one.
    """
    from peer import build_maze_diffuser

    for name in MAZE_PLANNERS:
        planner = diffplan.load(name, seed=0)
        observation, goal = get_start_and_goal(planner)
        median = measure_median(partial(planner.plan, observation, goal=goal))
        peer = measure_median(partial(build_maze_diffuser(planner.checkpoint.metadata.task.name), observation), 0, 1)
        yield [name, describe_job(planner), format_seconds(median), format_seconds(peer), format_ratio(peer / median)]


@register_section(
    "user_code", "Code", "Denoiser, objective passes", "One `act`", "Over dcg", "`evaluate`, for each step", "Over dcg"
)
def measure_user_code() -> Rows:
    """User-defined code against the built-in dcg, on one core: `act` on hopper-medium, and `evaluate`, with tracing,
    on 25 episodes of halfcheetah-medium, which cannot terminate. "An objective and the value" does more work: each
    objective pass evaluates both. The policy calls the built-in planner through `diffplan.policy(elementwise=True)`.
    """
    height, builtin = torch.tensor(1.3), diffplan.load("halfcheetah-medium")

    def apply_momentum(x: torch.Tensor, step: diffplan.Step, beta: float = 0.5) -> tuple[torch.Tensor, torch.Tensor]:
        step.memory["velocity"] = velocity = beta * step.memory.get("velocity", 0) + (1 - beta) * step.push(x)
        return x, step.denoise(x + velocity)

    def hold_height(plan: diffplan.Trajectories) -> torch.Tensor:
        return -(plan.observations[:, 1:, 0] - height).abs().mean(dim=1)

    def clamp_height(plan: diffplan.Trajectories) -> diffplan.Trajectories:
        plan.observations[..., 0].clamp_(max=1.8)
        return plan

    cases: dict[str, dict[str, Any]] = {
        "dcg": {},
        "A rule with momentum": {"guidance": apply_momentum},
        "An objective": {"objective": hold_height},
        "An objective and the value": {"objective": hold_height, "value_weight": 1},
        "A constraint": {"constraint": clamp_height},
    }
    planners = {label: diffplan.load("hopper-medium", **keywords) for label, keywords in cases.items()}
    observation, _ = get_start_and_goal(planners["dcg"])
    medians = measure_interleaved({label: partial(planner.act, observation) for label, planner in planners.items()})
    cases["A policy"] = {"guidance": diffplan.policy(lambda x: builtin.act(x), label="policy", elementwise=True)}
    step_seconds = {}
    for label, keywords in cases.items():
        start_time = time.perf_counter()
        result = evaluate("halfcheetah-medium", episodes=select_size(25, 1), workers=1, **keywords)
        step_seconds[label] = (time.perf_counter() - start_time) / sum(result.steps)
        cells = [label, ", ".join(map(str, planners.get(label, builtin).count_evaluations()))]
        for times in (medians, step_seconds):
            cells += (
                [format_seconds(times[label]), format_ratio(times[label] / times["dcg"])]
                if label in times
                else ["", ""]
            )
        yield cells


@register_section("batches", "Rule", "Job", "Batch of 1", "64", "4,096")
def measure_batches() -> Rows:
    """Microseconds for each Hopper observation, on one core."""
    cases = [*(("hopper-medium", rule, {}) for rule in RULES), ("hopper-medium", "dcg", {"candidates": 64})]
    cases += [("hopper-medium-long", "dcg", {}), ("hopper-medium-long", "dcg", {"candidates": 64})]
    for name, rule, overrides in select_size(cases, cases[:1]):
        planner = diffplan.load(name, rule, **overrides)
        observation, cells = get_start_and_goal(planner)[0], [f"`{rule}`", describe_job(planner)]
        for size in (1, 64, 4096):
            if size * planner.settings.candidates * planner.spec.horizon > 2**17:
                cells.append("not run")
            else:
                seconds = measure_median(partial(planner.act, np.tile(observation, (size, 1))), 0.2, 1)
                cells.append(f"{1e6 * seconds / size:,.0f}")
        yield cells


def time_simulator(task_name: str, episodes: Sequence[Episode]) -> float:
    """Return the time that `mj_step` alone takes for `episodes`."""
    env: Any = make_env(find_task(task_name)).unwrapped
    model, data, controls, frame_skip = env.model, env.data, env.data.ctrl, env.frame_skip
    start_time = time.perf_counter()
    for episode in episodes:
        env.reset(seed=episode.seed)
        for action in episode.actions:
            controls[:] = action
            mujoco.mj_step(model, data, frame_skip)
    return time.perf_counter() - start_time


@register_section("evaluation", "Path", "Time", "Over the bare simulator")
def measure_evaluation() -> Rows:
    """100 episodes of each default locomotion planner, on all cores. The bare simulator is `mj_step` alone, replaying
    the same episodes on the same cores. The others also plan, compute rewards, and check plans in the simulator.
    """
    pool, episode_count, totals = LocalPool(), select_size(100, 2), np.zeros(4)
    for name in LOCOMOTION_PLANNERS:
        planner = diffplan.load(name)
        task, seeds = planner.checkpoint.metadata.task, range(episode_count)
        record_episodes = partial(run_episodes, make_env_spec(task), planner.make_policy())
        shards = list(
            pool.map(
                record_episodes, [seeds[index :: pool.workers] for index in range(min(pool.workers, episode_count))]
            )
        )
        totals += (
            max(pool.map(partial(time_simulator, task.name), shards)),
            time_call(partial(evaluate, name, episodes=episode_count)),
            *(time_command("evaluate", name, episodes=episode_count) for _ in ("uncached", "cached")),
        )
    labels = (
        "Bare simulator",
        "`evaluate` from Python, with running workers",
        "`diffplan evaluate`, the first time: it imports torch and traces",
        "`diffplan evaluate`, with the cached graph",
    )
    for label, seconds in zip(labels, totals, strict=True):
        yield [label, format_seconds(seconds), format_ratio(seconds / totals[0])]


@register_section("cores", "Until", "Time", "Cores busy", "Cores running episodes")
def measure_core_utilization() -> Rows:
    """A simulated study on 32 cores: five planners for each task, pdg and dcg tuned, and 100 test episodes for each of
    four methods. The main process runs for real. Workers follow a virtual clock, with measured costs of each job.
    Training, which takes one core for each run, is excluded; the workers have imported torch, as they have after it.
    The last column does not count tracing as busy.
    """
    data: dict[str, list[str]] = {name: [] for name in LOCOMOTION_PLANNERS}
    for name in LOCOMOTION_PLANNERS:
        checkpoint = read_checkpoint(name)
        for seed in range(select_size(5, 1)):
            checkpoint.model.normalizer.mean.add_(1e-6)  # a study rejects equal weights
            metadata = checkpoint.metadata.replace(train_config=checkpoint.metadata.train_config | {"seed": seed})
            write_checkpoint(path := Path(f"{name}-{seed}.safetensors"), checkpoint.model, metadata)
            data[name].append(str(path))
    path, pool = write_study(data=data, tune=True, episodes=100), SimulatedPool(32)
    with use_torch_threads(1), patch.object(resources, "open_pool", lambda *arguments: nullcontext(pool)):
        study(path, uuid4().hex, workers=1)
    for label, seconds in (("The last episode", pool.last_job_time), ("The report is written", pool.advance_clock())):
        busy_seconds = pool.rollout_seconds + pool.tracing_seconds, pool.rollout_seconds
        yield [label, format_seconds(seconds), *(f"{busy / (pool.workers * seconds):.0%}" for busy in busy_seconds)]


@register_section("dry_run", "Study", "Estimate", "Actual", "Estimate / actual")
def measure_dry_run() -> Rows:
    """`study --dry-run` against the same command without it, on all cores. Training is on random transitions."""
    training = {"task": "halfcheetah", "trust_rows": True, "steps": select_size(300, 2)}
    studies = {
        "Walker2d at both horizons, 20 episodes": {
            "data": {"Default": "walker2d-medium", "Long": "walker2d-medium-long"},
            "episodes": select_size(20, 1),
        },
        "The large maze, 100 episodes": {"data": {"Maze": "maze2d-large"}, "episodes": 100},
        "HalfCheetah, 2 seeds of 300 gradient steps": {
            "data": {"Random": write_random_dataset(100_000)},
            "train": training,
            "seeds": [0, 1],
            "episodes": select_size(10, 1),
        },
    }
    for label in select_size(list(studies), list(studies)[2:]):
        arguments = "study", write_study(**studies[label], tune=False), f"--out={uuid4().hex}"
        cost = json.loads(run_command(*arguments, "--dry-run", "--json"))
        estimate, actual = cost["episode_seconds"] + cost["training_seconds"], time_command(*arguments)
        yield [label, format_seconds(estimate), format_seconds(actual), format_ratio(estimate / actual)]


@register_section("features", "Feature", "Small", "Python: small", "10×", "Ratio", "CLI: small", "10×", "Ratio")
def measure_features() -> Rows:
    """Each feature on a small input and on ten times the work, on all cores. A command also starts Python and its
    workers, and never has a cached graph. Training is on random transitions.
    """
    step_count, episode_count = select_size((20, 4), (1, 1))

    def make_evaluation(planner: Any, count: int = episode_count, **options: Any) -> Callable[[int], Any]:
        return lambda factor: (evaluate, [planner], options | {"episodes": factor * count})

    def make_training(*dims: int, **options: Any) -> Callable[[int], Any]:
        def make_call(factor: int) -> Any:
            dataset = write_random_dataset(factor * select_size(50_000, 5000), *dims)
            return train, [dataset], options | {"out": uuid4().hex, "steps": factor * step_count}

        return make_call

    halfcheetah = {"task": "halfcheetah", "trust_rows": True, "backbone": MIXER_BACKBONE}
    mixer_run = train(make_random_dataset(5000), uuid4().hex, steps=1, **halfcheetah)
    episodes, training = f"{episode_count} episodes", f"50,000 transitions, {step_count} steps"
    cases = [
        (
            "Goal planning: maze2d-medium, any goal",
            f"{5 * episode_count} episodes",
            make_evaluation("maze2d-medium", 5 * episode_count, any_goal=True),
        ),
        ("`smc`: halfcheetah-medium", episodes, make_evaluation("halfcheetah-medium", guidance="smc")),
        (
            "Warm starts: halfcheetah-medium-long",
            episodes,
            make_evaluation("halfcheetah-medium-long", warm_start_steps=1),
        ),
        ("A custom backbone: evaluation", episodes, make_evaluation(mixer_run, backbone=MIXER_BACKBONE)),
        ("A custom backbone: training", training, make_training(**halfcheetah)),
        ("Training with no simulator", training, make_training(9, 2, task="none", trust_rows=True)),
    ]
    evaluate("hopper-medium", episodes=CORE_COUNT)  # start the workers
    for label, size, make_call in cases:
        cells = [label, size]
        for is_command in (False, True):
            durations = []
            for factor in select_size((1, 10), (1,)):
                function, arguments, options = make_call(factor)
                if is_command:
                    with patch.dict(os.environ, DIFFPLAN_CACHE_DIR=uuid4().hex):
                        durations.append(time_command(function.__name__, *arguments, **options))
                else:
                    durations.append(time_call(partial(function, *arguments, **options)))
            cells += (
                format_seconds(durations[0]),
                format_seconds(durations[-1]),
                format_ratio(durations[-1] / durations[0]),
            )
        yield cells


def time_episodes(count: int) -> float:
    return time_call(partial(evaluate, "maze2d-umaze", episodes=count, workers=1))


def time_candidates(count: int) -> float:
    return measure_median(partial(diffplan.load("walker2d-medium", candidates=count).act, np.ones((16, 17))))


def time_horizon(horizon: int) -> float:
    return measure_median(partial(diffplan.Planner(make_hopper_checkpoint(horizon=horizon)).act, np.ones((16, 11))))


def time_datasets(count: int) -> float:
    """Time a study of `count` datasets, with a few gradient steps and episodes for each."""
    data = {f"Dataset {index}": write_random_dataset(50_000 + index) for index in range(count)}
    path = write_study(episodes=4, tune=False, data=data, train={"task": "walker2d", "steps": 10, "trust_rows": True})
    return time_call(partial(study, path, uuid4().hex, workers=1))


def measure_time_and_memory(time_job: Callable[[int], float], size: int) -> tuple[float, int]:
    torch.set_num_threads(1)
    logger.disabled = True
    return time_job(size), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@register_section("scale", "Ten times the", "From", "Time", "Peak memory of the process")
def measure_scaling() -> Rows:
    """Ten times the work, on one core, each in a new process."""
    sizes = select_size({time_episodes: 50, time_candidates: 64, time_horizon: 32, time_datasets: 1}, {time_horizon: 2})
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as executor:
        for time_job, size in sizes.items():
            small, large = executor.map(partial(measure_time_and_memory, time_job), (size, 10 * size))
            yield [time_job.__name__.removeprefix("time_"), str(size), *map(format_ratio, np.divide(large, small))]


@register_section("commands", "Command", "Time")
def measure_commands() -> Rows:
    """Complete commands, on all cores."""
    yield ["`diffplan --help`", format_seconds(measure_median(partial(run_command, "--help")))]
    options = select_size({"episodes": 100, "tune": True}, {"episodes": 1, "best_of": 0, "tune": False})
    seconds = time_call(partial(compare, "hopper-medium", **options))
    yield ["A tuned comparison on Hopper, with 100 test episodes for each method", format_seconds(seconds)]
    yield ["`diffplan track`", format_seconds(time_command("track", select_size(f"--out={uuid4().hex}", "--help")))]


def prepare_training(path: Path) -> None:
    dataset, config = load_dataset_and_config(path, None, {"trust_rows": True})
    dataset.summarize()
    build_training(dataset, config, torch.device("cpu"))


@register_section("loading", "Transitions", "Time", "Arrays at the peak")
def measure_loading() -> Rows:
    """From an HDF5 file of Walker2d's dimensions to the first gradient step. The data is random, so not validated."""
    for count in select_size((10**6, 10**7), (10**4,)):
        with h5py.File(path := Path("walker2d.hdf5"), "w") as file:
            file.update(make_random_dataset(count))
        tracemalloc.start()
        prepare_training(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield [f"{count:,}", format_seconds(time_call(partial(prepare_training, path))), f"{peak_bytes / 1e6:,.0f} MB"]
        path.unlink()


def train_on_one_core(dataset: str, preset: str) -> tuple[str, float, Path]:
    with use_torch_threads(1):
        start_time = time.process_time()
        run = train(dataset, Path(uuid4().hex).resolve(), recipe=preset, **select_size({}, {"steps": 2}))
        return preset, time.process_time() - start_time, run


@register_section("training", "Preset", "Core-minutes", "Untuned DCG's score")
def measure_training() -> Rows:
    """One run of each preset on `--dataset`, on one core each, and its mean over 50 episodes."""
    presets = "default", "long"
    with ProcessPoolExecutor(min(CORE_COUNT, len(presets)), multiprocessing.get_context("forkserver")) as executor:
        runs = list(executor.map(partial(train_on_one_core, os.environ["BENCHMARK_DATASET"]), presets))
    for preset, seconds, run in runs:
        yield [preset, f"{seconds / 60:.1f}", f"{evaluate(run, episodes=select_size(50, 1)).scores.mean():.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", choices=SECTIONS, help="by default all, and training only with --dataset"
    )
    parser.add_argument("--dataset", type=Path, help="a file for the section training, which takes two whole runs")
    parser.add_argument(
        "--smoke", action="store_true", help="check that the sections run, at sizes too small to mean anything"
    )
    arguments = parser.parse_args()
    names = arguments.sections or [name for name in SECTIONS if name != "training" or arguments.dataset]
    if "training" in names and not arguments.dataset:
        parser.error("the section training needs --dataset")
    if sys.dont_write_bytecode:
        parser.error("unset PYTHONDONTWRITEBYTECODE: without cached bytecode, every start-up takes seconds longer")
    if arguments.dataset:
        os.environ["BENCHMARK_DATASET"] = str(arguments.dataset.resolve())
    logger.disabled = True
    torch.set_num_threads(CORE_COUNT)
    print(f"# Speed\n\nOne run on {describe_processor()}.")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["DIFFPLAN_CACHE_DIR"] = directory
        for name in names:
            print(f"{name} took {time_call(SECTIONS[name]):.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
