"""The object that `compare` and `study` return: a `StudyResult` with shortcuts to the report renderers."""

from typing import TYPE_CHECKING

from .results import StudyResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Study(StudyResult):
    """All results of a comparison. `Study.model_validate_json` opens the results.json of any release."""

    # The renderers are imported on use, because matplotlib and pandas are slow to import.

    def frame(self) -> DataFrame:
        """Return one row for each test episode, with the columns of episodes.csv."""
        from .report.episode_table import build_episode_frame

        return build_episode_frame(self)

    def latex(self) -> str:
        """Return the text of table.tex."""
        from .report.results_table import build_results_table

        return build_results_table(self).to_latex()

    def markdown(self) -> str:
        """Return the text of table.md."""
        from .report.results_table import build_results_table

        return build_results_table(self).to_markdown()

    def figures(self) -> dict[str, Figure]:
        """Return the report's figures, by file name."""
        from .report.figures import draw_figures

        return draw_figures(self)

    def _repr_html_(self) -> str:
        from .report.html import format_summary_html

        return format_summary_html(self)
