"""Score planners in the simulator: `evaluate` for one guidance rule, and `compare` for several."""

from typing import TYPE_CHECKING

from ..utils.lazy import make_lazy_exports

if TYPE_CHECKING:
    from .collection import collect
    from .comparison import compare
    from .config import ComparisonConfig, EvaluationConfig
    from .evaluation import evaluate
    from .results import Evaluation
    from .study import Study

__all__ = ["ComparisonConfig", "Evaluation", "EvaluationConfig", "Study", "collect", "compare", "evaluate"]
__getattr__ = make_lazy_exports(
    __name__,
    {
        "collection": ["collect"],
        "comparison": ["compare"],
        "config": ["ComparisonConfig", "EvaluationConfig"],
        "evaluation": ["evaluate"],
        "results": ["Evaluation"],
        "study": ["Study"],
    },
)
