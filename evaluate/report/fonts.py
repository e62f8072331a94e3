"""Find a font for each character of a label, so that no figure or video frame shows a missing-glyph box."""

from functools import cache

import noto_cjk_sans_jp_regular
from matplotlib.font_manager import FontEntry, fontManager, get_font

DEFAULT_FAMILY = "DejaVu Sans"  # comes with matplotlib
CJK_FAMILY = "Noto Sans CJK JP"  # covers Chinese and Korean too
PLACEHOLDER_FAMILY = "Last Resort"  # maps every character to a box


@cache
def find_font(character: str) -> FontEntry | None:
    """Return the first font that has `character`: the default font, the CJK font, or one installed on the system."""
    return next((font for font in _list_fonts() if get_font(font.fname).get_char_index(ord(character))), None)


def list_font_families(text: str) -> list[str]:
    """Return the default font family, followed by the others that `text` needs."""
    fonts = (find_font(character) for character in text if not character.isascii())
    return list(dict.fromkeys([DEFAULT_FAMILY, *(font.name for font in fonts if font)]))


def replace_missing_glyphs(text: str) -> str:
    """Replace each character that no font has by its code point, as in `<U+0E01>`."""
    return "".join(
        character if character.isascii() or find_font(character) else f"<U+{ord(character):04X}>" for character in text
    )


@cache
def _list_fonts() -> list[FontEntry]:
    fontManager.addfont(str(noto_cjk_sans_jp_regular.FONT_PATH))
    fonts = [
        font
        for font in fontManager.ttflist
        if (font.style, font.weight, font.stretch) == ("normal", 400, "normal")
        and not font.name.startswith(PLACEHOLDER_FAMILY)
    ]
    return sorted(fonts, key=lambda font: (font.name != DEFAULT_FAMILY, font.name != CJK_FAMILY, font.name))
