import io
import itertools

import numpy as np
import pypdfium2
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from scipy import stats
from synthetic_study import TRIAL_SCORES, make_study, make_sweep_study, set_sampler

from diffplan.evaluate.report import plotting
from diffplan.evaluate.report.figures import list_figure_factories
from diffplan.evaluate.report.fonts import replace_missing_glyphs
from diffplan.evaluate.report.mujoco_rendering import draw_caption

# Missing glyphs of one script all get the same box, so two words of equal length differ only if they are drawn.
CJK_WORD_PAIRS = [("简体", "实验"), ("繁體", "實驗"), ("かな", "えり"), ("한국", "실험")]
UNASSIGNED_CHARACTER = "\U00040000"

pytestmark = pytest.mark.filterwarnings("error:Glyph")


def draw_figure(study, name):
    return list_figure_factories(study)[name].draw()


def encode_title(title, file_format):
    figure, (axes,) = plotting.create_panels(1, 1, height=1)
    plotting.label_axes(axes, title)
    return plotting.encode_figure(figure, file_format)


def test_budget_curve_averages_the_best_scores_so_far():
    line = draw_figure(make_study(datasets=["A"]), "budget").axes[0].lines[0]
    assert line.get_xydata().tolist() == [[12, 50], [40, 56], [90, 60]]


def test_scale_curve_has_intervals_the_good_range_and_the_unguided_score():
    axes, *others = draw_figure(make_study(datasets=["A"], seed_count=1), "tuning").axes
    assert [panel.get_title() for panel in (axes, *others)] == ["A: pdg", "A: dcg", "A: custom"]
    (container,) = axes.containers
    expected = [
        [[scale, bound] for bound in stats.t.interval(0.95, 8, score, 2)]
        for scale, score in TRIAL_SCORES.items()
        if scale
    ]
    np.testing.assert_allclose(container.lines[2][0].get_segments(), expected)
    (band,) = axes.patches
    assert (band.get_x(), band.get_x() + band.get_width()) == (0.5, 2)
    (ring,) = (line for line in axes.lines if line.get_fillstyle() == "none")
    assert ring.get_xydata().tolist() == [[1, 60]]
    assert list(axes.lines[-1].get_ydata()) == [40, 40]
    assert "edge" not in axes.get_xlabel()


def test_scale_curve_says_when_the_best_scale_is_at_the_edge():
    study = make_study(
        transform=lambda entry: entry.replace(tuning=entry.tuning and entry.tuning.replace(is_at_edge=True))
    )
    assert "edge" in draw_figure(study, "tuning").axes[0].get_xlabel()


def test_every_figure_names_the_methods_that_used_the_proposal():
    figures = make_sweep_study(datasets=["A"], transform=set_sampler({"dcg"}, proposal=1)).figures()
    assert figures.keys() == {"scores", "profiles", "execution", "tuning", "budget", "sweep-steps"}
    assert all("proposal 1 for dcg" in " ".join(figure.get_suptitle().split()) for figure in figures.values())
    assert figures["profiles"]._repr_png_().startswith(b"\x89PNG")


def test_assign_colors_returns_distinct_colors():
    colors = plotting.assign_colors([*plotting.METHOD_COLORS, "best-of-8", *(f"rule{index}" for index in range(20))])
    assert len(set(colors.values())) == len(colors)


@pytest.mark.parametrize("name", ["scores", "sweep-steps"])
@pytest.mark.parametrize(
    "label", ["HalfCheetah medium-expert with a long label", "半猎豹中等专家数据集的一个长标签" * 2]
)
def test_long_titles_are_neither_clipped_nor_overlapping(name, label):
    datasets = [f"{label} {index}" for index in (0, 1)]
    study = make_sweep_study(values=(2, 4), datasets=datasets, transform=set_sampler({"custom"}, proposal=1))
    figure = draw_figure(study.replace(labels={"custom": label}), name)
    FigureCanvasAgg(figure).draw()
    artists = (*(axes.title for axes in figure.axes), *figure.legends, *figure.texts)
    boxes = [artist.get_window_extent() for artist in artists]
    assert all(figure.bbox.containsx(box.x0) and figure.bbox.contains(box.x1, box.y1) for box in boxes)
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


@pytest.mark.parametrize("words", CJK_WORD_PAIRS)
def test_cjk_labels_are_drawn_in_png_pdf_and_video_frames(words):
    images = {"png": [], "pdf": [], "frame": []}
    for word in words:
        images["png"].append(Image.open(io.BytesIO(encode_title(word, "png"))))
        images["pdf"].append(pypdfium2.PdfDocument(encode_title(word, "pdf"))[0].render().to_pil())
        images["frame"].append(Image.new("RGB", (96, 32)))
        draw_caption(images["frame"][-1], f"{word} 1", font_size=16)
    assert all(first.tobytes() != second.tobytes() for first, second in images.values())


def test_figure_stores_outlines_only_when_it_needs_a_fallback_font():
    svg, pdf = encode_title("实验", "svg"), encode_title("实验", "pdf")
    assert b"<text" not in svg
    assert b'id="NotoSansCJK' in svg
    assert b"/FontFile2" not in pdf  # an OpenType font embedded as TrueType is blank in some viewers
    assert ">σ − 1</text>".encode() in encode_title("σ − 1", "svg")
    assert b"/Type3" not in encode_title("σ − 1", "pdf")


def test_character_without_a_font_is_shown_as_its_code_point():
    assert replace_missing_glyphs(f"a\n中{UNASSIGNED_CHARACTER}") == "a\n中<U+40000>"
    assert b"&lt;U+40000&gt;" in encode_title(UNASSIGNED_CHARACTER, "svg")
