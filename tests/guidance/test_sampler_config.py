import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffplan import DiffplanError, Settings
from diffplan.guidance.schedules import GUIDANCE_SCHEDULES

INVALID_VALUES = {int: [1.5, True, "2", None], float: [True, "0.5", None, float("nan")], bool: ["false", 0, 1, None]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (name, value)
        for name, field in Settings.model_fields.items()
        for value in INVALID_VALUES.get(field.annotation, [])
    ],
)
def test_config_rejects_value_of_wrong_type(name, value):
    with pytest.raises(DiffplanError, match=f"^{name} = "):
        Settings().replace(**{name: value})


def test_config_accepts_numpy_scalars():
    assert Settings(steps=np.int64(2), scale=np.float32(0.5), blend=np.int32(1)) == Settings(
        steps=2, scale=0.5, blend=1
    )


@pytest.mark.parametrize(
    ("changes", "message"), [({"solver": "ddin"}, "did you mean 'ddim'"), ({"sigma_min": 3}, "below sigma_max")]
)
def test_config_rejects_inconsistent_values(changes, message):
    with pytest.raises(DiffplanError, match=message):
        Settings.parse(changes)


def test_structure_distinguishes_only_what_changes_the_graph():
    config = Settings(scale=1, proposal=0.25)
    assert config.get_structure() == config.replace(scale=2, shape="state", blend=1, proposal=1).get_structure()
    assert config.get_structure() != config.replace(proposal=0).get_structure()


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(
    st.builds(
        Settings,
        scale=st.sampled_from([0, 0.5]),
        shape=st.sampled_from(list(GUIDANCE_SCHEDULES)),
        schedule=st.sampled_from(["exponential", "cosine"]),
        steps=st.integers(1, 50),
        refinements=st.integers(0, 3),
        sigma_max=st.floats(1, 1000),
        sigma_min=st.floats(1e-6, 0.9),
    )
)
def test_sigmas_decrease_and_runtime_parameters_fit_structure(config):
    assert all(sigma > next_sigma >= 0 for sigma, next_sigma in config.get_sigma_pairs())
    assert config.get_sigma_pairs()[0][0] == pytest.approx(config.sigma_max)
    assert len(config.get_runtime_parameters()) == len(config.get_structure().get_runtime_parameters())
