"""The style that all figures share. Nothing here opens a window or changes matplotlib's rcParams."""

import colorsys
import io
import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import NullLocator
from rich.cells import cell_len

from ...utils.files import write_atomically
from .fonts import list_font_families, replace_missing_glyphs

# From the Okabe-Ito palette, which readers with color blindness can distinguish.
METHOD_COLORS = {
    "none": "#777777",
    "actor": "#000000",
    "pdg": "#D55E00",
    "dcg": "#0072B2",
    "diffuser": "#009E73",
    "cfg": "#CC79A7",
    "drgd": "#E69F00",
    "dps": "#56B4E9",
}
BEST_OF_N_COLOR = "#B5B5B5"
CUSTOM_COLORS = ("#AA4499", "#117733", "#999933", "#332288", "#882255", "#44AA99")  # from Paul Tol's muted palette
GOLDEN_RATIO = (1 + 5**0.5) / 2

TITLE_SIZE, LABEL_SIZE, TICK_SIZE = 10, 9, 8  # points
CHARACTER_WIDTH = 0.6 / 72  # inches for each point of font size: slightly above the mean of DejaVu Sans
LINE_HEIGHT = 0.15  # inches
LEGEND_ENTRY_WIDTH = 2.4  # inches; longer entries are wrapped
AXIS_MARGIN = 0.7  # inches beside each panel, for its ticks and label


class ReportFigure(Figure):
    """A figure that finds a font for each character of its text, and that a notebook displays without pyplot."""

    def draw(self, renderer: RendererBase) -> None:
        self.apply_fallback_fonts()
        super().draw(renderer)

    def apply_fallback_fonts(self) -> bool:
        """Set the fonts of each text that the default font does not cover, and return whether there is any."""
        has_fallback = False
        for text in self.findobj(Text):
            if not text.get_text().isascii():
                text.set_text(replace_missing_glyphs(text.get_text()))
                if len(families := list_font_families(text.get_text())) > 1:
                    text.set_fontfamily(families)
                    has_fallback = True
        return has_fallback

    def _repr_png_(self) -> bytes:
        return encode_figure(self, "png")


def assign_colors(methods: Iterable[str]) -> dict[str, str]:
    """Return a distinct color for each method. A built-in rule always has the same one."""
    custom_colors = _generate_custom_colors()
    return {
        method: METHOD_COLORS.get(method) or (BEST_OF_N_COLOR if method.startswith("best-of-") else next(custom_colors))
        for method in methods
    }


def get_color(method: str) -> str:
    """Return the color of a `method` that is drawn alone."""
    return assign_colors([method])[method]


def _generate_custom_colors() -> Iterator[str]:
    yield from CUSTOM_COLORS
    for index in itertools.count():  # multiples of the golden ratio never repeat a hue
        yield to_hex(colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.7, 0.75))


def escape_text(text: str) -> str:
    """Escape dollar signs, between which matplotlib would parse a formula."""
    return text.replace("$", r"\$")


def wrap_text(text: str, inches: float, font_size: float) -> str:
    """Escape `text`, and break it into lines of at most `inches`. CJK characters count twice."""
    text = replace_missing_glyphs(text)
    mean_character_width = font_size * CHARACTER_WIDTH * max(1, cell_len(text) / max(1, len(text)))
    return escape_text(textwrap.fill(text, max(1, int(inches / mean_character_width)), break_on_hyphens=False))


def create_panels(count: int, columns: int, width: float = 3.4, height: float = 2.7) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of `count` axes, each `width` by `height` inches."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = ReportFigure(figsize=(max(width * columns, 6.0), height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(which="both", labelsize=TICK_SIZE)
        axes.grid(alpha=0.2)
    return figure, panels


def label_axes(axes: Axes, title: str, x: str = "", y: str = "", margin: float = AXIS_MARGIN) -> None:
    """Set the title and axis labels, wrapped to the panel's width less `margin` inches."""
    figure, subplot_spec = axes.get_figure(root=True), axes.get_subplotspec()
    assert figure is not None
    width = figure.get_figwidth() / (subplot_spec.get_gridspec().ncols if subplot_spec else 1) - margin
    axes.set_title(wrap_text(title, width, TITLE_SIZE), fontsize=TITLE_SIZE)
    axes.set_xlabel(wrap_text(x, width, LABEL_SIZE), fontsize=LABEL_SIZE)
    axes.set_ylabel(escape_text(y), fontsize=LABEL_SIZE)


def add_legend(figure: Figure, colors: Mapping[str, str]) -> None:
    """Add a legend of `colors`, keyed by name, below the panels and in as many columns as fit."""
    names = [wrap_text(name, LEGEND_ENTRY_WIDTH, TICK_SIZE) for name in colors]
    max_length = max(cell_len(line) for name in names for line in name.splitlines() or [""])
    columns = max(1, int(figure.get_figwidth() / (max_length * TICK_SIZE * CHARACTER_WIDTH + AXIS_MARGIN)))
    line_count = -(-len(names) // columns) * max(len(name.splitlines()) for name in names)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * (1 + line_count))
    handles = [Line2D([], [], color=color, linewidth=2.5) for color in colors.values()]
    figure.legend(handles, names, loc="outside lower center", ncols=columns, fontsize=TICK_SIZE, frameon=False)


def add_note(figure: Figure, sentences: Sequence[str]) -> None:
    """Add `sentences`, if there are any, above the panels."""
    if sentences:
        note = wrap_text(" ".join(sentences), figure.get_figwidth(), TICK_SIZE)
        figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * len(note.splitlines()))
        figure.suptitle(note, fontsize=TICK_SIZE)


def use_log_x_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as the content of a png, svg or pdf file."""
    # Text stays text in SVG, and PDF embeds TrueType fonts, because journals reject the default Type 3. Fallback fonts
    # need outlines instead: an SVG viewer may lack them, and matplotlib writes an invalid PDF for an OpenType font.
    needs_outlines = isinstance(figure, ReportFigure) and figure.apply_fallback_fonts()
    svg_type, pdf_type = ("path", 3) if needs_outlines else ("none", 42)
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": svg_type, "pdf.fonttype": pdf_type}):
        figure.savefig(buffer, format=file_format, dpi=130)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    write_atomically(path, encode_figure(figure, path.suffix[1:]))
