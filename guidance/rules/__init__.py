"""The registry of built-in guidance rules. To add one, write it in a file here and list it in `RULES`."""

from pathlib import Path

from ...utils.errors import DiffplanError, make_unknown_name_error
from ...utils.user_code import load_function
from ..rule import Rule, RuleFunction, rule
from . import cfg, drgd, gradient, mpgd, smc

type Guidance = str | Rule | RuleFunction

RULES: dict[str, Rule] = {
    builtin.label: builtin
    for builtin in (
        gradient.denoise_unguided,
        gradient.apply_pdg,
        gradient.apply_dcg,
        gradient.apply_diffuser_guidance,
        gradient.apply_dps,
        cfg.apply_cfg,
        drgd.apply_drgd,
        mpgd.apply_mpgd,
        smc.apply_smc,
    )
}


def find_rule(guidance: Guidance, directory: Path | None = None) -> Rule:
    """Resolve a built-in name, "file.py:function", "module:function" or a function to a `Rule`.

    Args:
        guidance: The rule or its name.
        directory: The base of a relative file path. By default, the working directory.

    Raises:
        DiffplanError: If the name is unknown, the file fails to load, or the function is not a valid rule.
    """
    if isinstance(guidance, str):
        if guidance in RULES:
            return RULES[guidance]
        if ":" not in guidance and not guidance.endswith(".py"):
            raise make_unknown_name_error("guidance rule", guidance, RULES)
        guidance = load_function(guidance, "guidance rule", directory)
    if not callable(guidance):
        raise DiffplanError(f"guidance must be a rule's name or a function, got {guidance!r:.60}")
    return guidance if isinstance(guidance, Rule) else rule(guidance)
