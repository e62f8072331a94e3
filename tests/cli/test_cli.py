"""The command tree, its flags and its error messages. Each command's behavior is tested with its own package."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch

from diffplan.cli.main import COMMANDS, DATA_COMMANDS, app, main
from diffplan.cli.options import BUILTIN_METHOD_NAMES
from diffplan.cli.output import print_blocks
from diffplan.evaluate.config import ComparisonConfig
from diffplan.evaluate.report.formats import Table
from diffplan.guidance.config import SamplerConfig
from diffplan.guidance.rules import RULES
from diffplan.planner.baselines import BASELINES

ALL_COMMANDS = [name for commands in COMMANDS.values() for name, *_ in commands] + [f"data {x}" for x in DATA_COMMANDS]

# Every flag of release 0.3.0.
SAMPLER = (
    "scale shape target refinements refine-sigma steps sigma-max sigma-min schedule solver temperature candidates "
    "clip blend proposal"
)
EXPORT = f"{SAMPLER} out guidance json objective value-weight constraint"
ROLLOUT = f"{EXPORT} physics replan-every any-goal task seed"
EVALUATE = f"{ROLLOUT} episodes metric workers ray-address wandb details"
RELEASED_FLAGS = {
    "export": EXPORT,
    "render": f"{ROLLOUT} seconds size",
    "evaluate": EVALUATE,
    "compare": f"{EVALUATE} focus tune no-tune tuning-episodes save-tuned margin best-of limit",
    "study": "out objective metric dry-run details device workers ray-address json",
    "train": "out task physics time-limit env-arguments trust-rows recipe config seed seeds steps horizon reward from "
    "device save-every workers ray-address wandb json",
    "geometry": "out learned dimension steps scale seed json",
    "track": "out vehicle references seed train json",
    "data info": "task physics time-limit env-arguments json",
    "data fetch": "json",
    "data regenerate": "out random steps seed task physics workers json",
    "data collect": "out steps guidance scale temperature seed task physics workers json",
}


def list_flags(command):
    subcommand = app
    for name in command.split():
        subcommand = subcommand[name]
    return {name for argument in subcommand.assemble_argument_collection() for name in argument.names}


def test_help_of_every_command_imports_no_heavy_library():
    script = (
        "import sys; from diffplan.cli.main import main\n"
        "assert main(['--help']) == 0 and not {'numpy', 'pydantic'} & sys.modules.keys()\n"
        f"assert not any(main([*command.split(), '--help']) for command in {ALL_COMMANDS})\n"
        "sys.exit(' '.join({'torch', 'mujoco', 'matplotlib', 'scipy', 'onnxruntime'} & sys.modules.keys()) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Usage: diffplan") == 1 + len(ALL_COMMANDS)


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_command_keeps_its_released_flags(command):
    assert list_flags(command) >= {f"--{name}" for name in RELEASED_FLAGS[command].split()}


def test_help_lists_exactly_the_registered_methods():
    assert set(BUILTIN_METHOD_NAMES) == {*RULES, *BASELINES}


@pytest.mark.parametrize("command", ["evaluate", "compare", "study"])
def test_command_has_device_and_wandb_flags(command):
    assert list_flags(command) >= {"--device", "--wandb"}


def test_compare_has_a_flag_for_every_config_field():
    names = (ComparisonConfig.model_fields.keys() | SamplerConfig.model_fields.keys()) - {"parameters"}
    assert list_flags("compare") >= {f"--{name.replace('_', '-')}" for name in names}


@pytest.mark.parametrize(("text", "replan_every"), [("never", "never"), ("5", 5)])
def test_option_groups_hold_only_the_passed_flags_with_their_types(text, replan_every):
    flags = f"--replan-every {text} --no-tune --metric a:b c:d --margin 2 --any-goal --steps 1e2 --no-clip --beta 0.9"
    _, bound, _ = app.parse_args(["compare", "planner", *flags.split()], exit_on_error=False)
    comparison = {"replan_every": replan_every, "tune": False, "metric": ("a:b", "c:d"), "margin": 2, "any_goal": True}
    assert bound.kwargs == {"comparison": comparison, "sampler": {"steps": 100, "clip": False}, "beta": "0.9"}
    assert ComparisonConfig.parse(bound.kwargs["comparison"]).margin == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evalute hopper-medium", "evaluate"),
        ("evaluate", "PLANNER"),
        ("evaluate hoper-medium", "hopper-medium"),
        ("evaluate hopper-medium --episode 3", "did you mean '--episodes'"),
        ("evaluate hopper-medium --sigma_mx 3", "did you mean '--sigma-max'"),
        ("evaluate hopper-medium --seed 1.5", "--seed must be an integer, got 1.5"),
        ("evaluate hopper-medium --replan-every 2.5", "--replan-every must be an integer"),
        ("evaluate hopper-medium --episodes inf", "--episodes"),
        ("train data.npz --out run --seeds 0 1.5", "--seeds must be an integer"),
        ("data regenerate maze2d-umaze --out data.hdf5 --steps 1e-1", "--steps must be an integer"),
        ("evaluate hopper-medium --episodes 0", "episodes = 0"),
        ("evaluate hopper-medium --scale nan", "scale = nan"),
        ("evaluate hopper-medium --solver ddmi", "ddim"),
        ("evaluate hopper-medium --replan-every sometimes", "--replan-every"),
        ("evaluate hopper-medium --workers 0", "workers"),
        ("evaluate hopper-medium --out ~no-such-user/results", "home directory"),
        ("compare hopper-medium --best-of 100000", "best_of = 100000"),
        ("compare hopper-medium --focus DCG", "did you mean 'dcg'"),
        ("export hopper-medium --value-weight 1", "objective"),
        ("export hopper-medium --out .", "directory"),
    ],
)
def test_invalid_input_gives_one_error_line(cli, arguments, message):
    workers = ["--workers", "1"] * (arguments.startswith(("evaluate ", "compare ")) and "--workers" not in arguments)
    assert message in cli.expect_error(*arguments.split(), *workers)


def allocate_in_onnx_runtime():
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }'
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"n": np.array([2**55])})


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(2**55), lambda: torch.empty(2**55), allocate_in_onnx_runtime],
    ids=["numpy", "torch", "onnxruntime"],
)
def test_failed_allocation_gives_one_error_line(cli, monkeypatch, allocate):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("diffplan.planner.planner.load", lambda *arguments: allocate())
    assert "out of memory" in cli.expect_error("export", "hopper-medium")


def test_unexpected_exception_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("diffplan.planner.planner.load", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["export", "hopper-medium"])


def test_output_is_transliterated_when_stdout_is_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["--version"]) == 0
    print_blocks([Table("σ", ["a − b"], [["1 ± 2"]], notes=["† 中"])])
    stdout.seek(0)
    output = stdout.read()
    assert all(expected in output for expected in ("sigma", "a - b", "1 +/- 2", r"* \u4e2d"))
