"""Symbol fonts show other characters than those that are stored: in Symbol, "10 mg" is seen as "10 µg"."""

from functools import cache

_SYMBOL_FROM_32 = " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}∼"
_SYMBOL_FROM_160 = "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪ ⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭"
# For each font: characters that follow each other, by the code of the first. Of the dingbats, these are the usual ones.
_FONTS = {
    "symbol": {0x20: _SYMBOL_FROM_32, 0xA0: _SYMBOL_FROM_160},
    "wingdings": {
        0x20: " ✏✂",
        0x28: "☎✆✉",
        0x43: "👍👎☜☞",
        0x4A: "☺😐☹",
        0x6C: "●○■☐☐☐☐⬧⧫◆❖⬥☒",
        0x80: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿",
        0x9E: "·•▪○○○◉◎○▪☐",
        0xAB: "★",
        0xD8: "➢",
        0xDF: "←→↑↓↖↗↙↘←→↑↓",
        0xEF: "⇦⇨⇧⇩⬄⇳",
        0xFB: "✗✓☒☑",
    },
    "wingdings2": {0x20: " ", 0x2A: "☐", 0x4F: "✗✓☒☑☒☒", 0x97: "•●○", 0xA2: "■☐"},
    "webdings": {0x20: " ", 0x61: "✓", 0x63: "☐", 0x72: "✗"},
}
_PRIVATE = 0xF000
TICKED, UNTICKED = "☒", "☐"


@cache
def _table(font: str) -> dict[int, str]:
    name = font.rpartition("+")[2].lower().replace(" ", "").removesuffix("-regular").removesuffix("mt")
    if name not in _FONTS:
        return {}
    # A code that is not listed must not pass for a letter. It goes where `formats.py` looks for unread symbols.
    shown = {code: chr(_PRIVATE + code) for code in range(0x20, 0x100)}
    shown |= {first + n: character for first, row in _FONTS[name].items() for n, character in enumerate(row)}
    return shown | {_PRIVATE + code: character for code, character in shown.items()}


def is_symbol_font(font: str | None) -> bool:
    return bool(font and _table(font))


def as_shown(text: str, font: str | None) -> str:
    return text.translate(_table(font)) if font else text
