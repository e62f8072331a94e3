import functools
from pathlib import Path

import pytest

from diffplan import DiffplanError, Settings, rule
from diffplan.guidance.rules import RULES, find_rule


@rule(label="Heavy ball", search={"beta": [0, 0.9]})
def momentum(x, step, beta=0.5):
    step.memory["velocity"] = beta * step.memory.get("velocity", 0) + step.push(x)
    return x, step.denoise(x) + step.memory["velocity"]


def test_rule_declares_label_parameters_and_search_space():
    assert (momentum.label, momentum.setting_names) == ("Heavy ball", ("scale", "shape", "beta"))
    assert momentum.search_space == {"beta": (0.0, 0.9)}
    extended = rule(momentum, search={"shape": ["sigma", "state"], "blend": [0, 1]})
    assert extended.search_space == {"beta": (0.0, 0.9), "shape": ("sigma", "state"), "blend": (0, 1)}
    assert not momentum.is_elementwise
    assert find_rule(functools.partial(momentum.function, beta=0.1)).parameters == {"beta": 0.1}


def test_apply_overrides_parses_flag_text_into_serializable_config():
    config = momentum.apply_overrides(momentum.make_default_config(Settings(scale=2)), {"beta": "0.25"})
    assert config.format_values(momentum.setting_names) == "scale 2.0, shape constant, beta 0.25"
    assert len({config, config.replace(beta=0.25), config.replace(beta=1.0)}) == 2
    assert Settings.parse(config.model_dump(mode="json")) == config


def test_rule_keeps_declaration_when_relabeled():
    assert rule(momentum, label="other").search_space == momentum.search_space
    relabeled = rule(RULES["drgd"], label="other")
    assert (relabeled.label, relabeled.preset_key, relabeled.is_elementwise) == ("other", "drgd", True)
    assert (relabeled.config_fields, relabeled.defaults) == (RULES["drgd"].config_fields, RULES["drgd"].defaults)


def test_default_config_gives_gradient_rules_same_guidance_weight():
    base_config = Settings(scale=8, shape="posterior", steps=1, sigma_max=0.3, refine_sigma=0.3)
    for name in ("pdg", "dcg", "diffuser", "dps", "drgd", "mpgd"):
        assert RULES[name].make_default_config(base_config).get_guidance_weights()[-1] == pytest.approx(8 * 0.09 / 1.09)
    assert RULES["none"].make_default_config(base_config).scale == 0


@pytest.mark.parametrize("name", RULES)
def test_proposal_reaches_every_rule_at_any_scale(name):
    config = RULES[name].make_default_config(Settings(proposal=0.5)).replace(scale=0)
    assert config.get_runtime_parameters()[-1] == 0.5
    assert RULES[name].make_default_config(Settings()).proposal == 0
    assert "proposal" not in RULES[name].search_space


def test_stored_preset_applies_only_to_same_version_of_rule():
    from diffplan.planner.checkpoint import Checkpoint, Preset, read_checkpoint
    from diffplan.planner.presets import resolve_sampler_config

    pretrained, weights = read_checkpoint("hopper-medium"), [1]

    def scale_sample(x, step):
        return x, x * weights[0]

    declared = find_rule(scale_sample)
    presets = {declared.preset_key: Preset(sampler_config=Settings(scale=77))}
    checkpoint = Checkpoint("tuned", pretrained.model, pretrained.metadata.replace(presets=presets))
    assert resolve_sampler_config(checkpoint, declared, {}).scale == 77
    weights[0] = 2
    for other in (declared, RULES["dps"]):
        assert resolve_sampler_config(checkpoint, other, {}).scale == pretrained.metadata.sampler_config.scale


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: momentum.apply_overrides(Settings(), {"bet": 1}), "did you mean 'beta'"),
        (lambda: momentum.apply_overrides(Settings(), {"beta": "high"}), "type of its default"),
        (lambda: momentum.apply_overrides(Settings(), {"beta": True}), "type of its default"),
        (lambda: momentum.apply_overrides(Settings(), {"beta": float("nan")}), "beta"),
        (lambda: momentum.apply_overrides(Settings(), {"target": 1}), "no effect"),
        (lambda: rule(lambda x, step, beta: 0), "default"),
        (lambda: rule(momentum, search={"gamma": [1]}), "cannot search 'gamma'"),
        (lambda: rule(momentum, search={"proposal": [1]}), "cannot search 'proposal'"),
        (lambda: rule(momentum, search={"beta": 1}), "a list"),
        (lambda: rule(momentum, owns=["proposal"]), "unknown per-rule setting 'proposal'"),
        (lambda: rule(momentum, noise_draws=1.5), "noise_draws must be an integer"),
        (lambda: rule(momentum, elementwise="false"), "elementwise must be true or false"),
        (lambda: rule(momentum, label="a\nb"), "label must be one line"),
        (lambda: find_rule(3), "name or a function"),
        (lambda: find_rule("DCG"), "did you mean 'dcg'"),
        (lambda: find_rule("rules.py"), "file.py:function"),
        (lambda: find_rule("absent.py:custom"), "no such file"),
        (lambda: find_rule("rules.py:cutsom"), "did you mean 'custom'"),
        (lambda: find_rule("broken.py:custom"), r"ZeroDivisionError.*broken.py, line 2"),
    ],
)
def test_rule_rejects_invalid_declarations_and_overrides(call, message):
    Path("rules.py").write_text("def custom(x, step):\n    return x, x\n")
    Path("broken.py").write_text("\n1 / 0\n")
    with pytest.raises(DiffplanError, match=message):
        call()
