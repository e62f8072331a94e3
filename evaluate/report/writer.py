"""Write the files of a study: JSON, CSV, Markdown, LaTeX, figures and the HTML report."""

from pathlib import Path

from ..results import StudyResult
from . import text
from .episode_table import format_episode_csv
from .figures import list_figure_factories
from .formats import escape_markdown
from .html import format_image_html, format_report_html
from .manifest import replace_report_files
from .plotting import encode_figure
from .results_table import build_results_table
from .tables import build_all_tables


def write_report(study: StudyResult, directory: Path) -> None:
    """Replace the report in `directory`, which the caller has locked.

    Raises:
        DiffplanError: A file that diffplan did not write has the name of a report file. Nothing is changed.
    """
    results_table, tables = build_results_table(study), build_all_tables(study)
    conditions = text.describe_conditions(study.evaluations, study.get_label)
    caveats = text.describe_caveats(study.evaluations, study.get_label)
    sentences = [*text.describe_verdicts(study), *caveats, *conditions, text.describe_statistics(study)]
    bullets = "\n".join(f"- {escape_markdown(sentence)}" for sentence in sentences)
    contents: dict[str, bytes | str] = {
        "results.json": study.model_dump_json() + "\n",
        "episodes.csv": format_episode_csv(study),
        "table.md": results_table.to_markdown() + "\n",
        "table.tex": results_table.to_latex() + "\n",
        "tables.md": "\n\n".join([bullets, *(table.to_markdown() for table in tables)]) + "\n",
        "tables.tex": "\n\n".join(table.to_latex() for table in tables) + "\n",
    }
    images = {}
    for name, factory in list_figure_factories(study).items():
        figure = factory.draw()
        contents[f"{name}.svg"] = svg = encode_figure(figure, "svg")
        figure.set_layout_engine("none")  # the layout is now computed, and takes most of the time
        contents[f"{name}.pdf"] = encode_figure(figure, "pdf")
        images[name] = format_image_html(svg, factory.caption)
    contents["report.html"] = format_report_html(study, images)
    replace_report_files(directory, contents)
