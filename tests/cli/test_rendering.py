import io
import itertools
import re

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from minicpm_edge import Prefill, Reasoning, Text
from minicpm_edge.cli.render.blocks import MAX_TAIL, BlockCutter, Prose
from minicpm_edge.cli.render.terminal_view import TerminalView

DOCUMENT = """# Title

Some *text* with `code`.

1. First
   - nested
2. Second

   ```python
   def f():

       return "x"
   ```
3. Third

| a | b |
|---|---|
| 1 | 2 |

\\[
a *
- b_1
\\]
The end."""


def view_and_output(width=60):
    output = io.StringIO()
    return TerminalView(
        Console(file=output, force_terminal=True, width=width, height=12, color_system="standard")
    ), output


def drawn(chunks, width=60):
    view, output = view_and_output(width)
    for chunk in chunks:
        view.show([Text(chunk)])
    view.close()
    screen = pyte.Screen(width, 200)
    pyte.Stream(screen).feed(output.getvalue().replace("\n", "\r\n"))
    return "\n".join(line.rstrip() for line in screen.display).rstrip()


def test_a_document_keeps_its_structure():
    lines = [" ".join(line.split()) for line in drawn([DOCUMENT]).split("\n")]
    assert lines[:8] == ["Title", "", "Some text with code.", "", "1 First", "• nested", "2 Second", ""]
    assert lines[8:13] == ["def f():", "", 'return "x"', "", "3 Third"]
    assert lines[-5:] == ["\\[", "a *", "- b_1", "\\]", "The end."]
    assert "1 2" in lines


@settings(max_examples=25)
@given(st.integers(1, 40))
def test_the_screen_is_the_same_however_the_text_arrives(size):
    assert drawn(DOCUMENT[at : at + size] for at in range(0, len(DOCUMENT), size)) == drawn([DOCUMENT])


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "a[0](x) &amp; <b>",
        r"C:\*.txt",
        "__init__",
        "def f():\n    return 1",
        "[1]: note",
        "$5 or $6",
        "$$a_1*b*c$$",
    ],
)
def test_what_is_not_formatting_is_shown_as_written(text):
    assert drawn([text]) == text


@pytest.mark.parametrize("piece", ["word ", "line\n", "- item\n", "| a | b |\n", "字"])
@pytest.mark.parametrize("opening", ["", "```\n"])
def test_the_tail_that_is_redrawn_stays_short(opening, piece):
    cutter = BlockCutter()
    cutter.feed(opening)
    for _ in range(6000):
        cutter.feed(piece)
        if tail := cutter.tail():
            assert len(tail.source if isinstance(tail, Prose) else "".join(tail.lines)) < 2 * MAX_TAIL


def test_progress_dim_reasoning_and_coloured_code():
    view, output = view_and_output()
    view.show([Prefill(512, 2048)])
    view.show([Prefill(2048, 2048), Reasoning("hmm"), Text("```python\nreturn 1\n")])
    assert all(part in output.getvalue() for part in ("512 of 2,048", "\x1b[2mhmm", "mreturn\x1b[0m"))


def test_after_a_resize_the_tail_is_erased_as_the_terminal_has_rewrapped_it():
    output = io.StringIO()
    console = Console(file=output, force_terminal=True, width=80, height=24)
    view = TerminalView(console)
    view.show([Text("x" * 70)])
    console.width = 30
    view.close()
    assert output.getvalue().count("\x1b[A") == 3


STARTS = ["", "", "- ", "1. ", "7) ", "> ", "> > ", "  ", "    ", "  - ", "# ", "| ", "```", "~~~ ", "* ", "$$"]
BITS = ["W", "W", "W.", "N.", "**W**", "`W`", "| W", "|", "[W](W)", "<W>", "---", "|---|---|", "_W", "\\W", ":"]


@settings(max_examples=120)
@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from(STARTS), max_size=2), st.lists(st.sampled_from(BITS), max_size=4)),
        max_size=8,
    ),
    st.integers(3, 60),
)
@pytest.mark.long
def test_every_word_and_number_is_shown(lines, size):
    numbers = itertools.count(4217)
    text = "\n".join("".join(starts) + " ".join(bits) for starts, bits in lines)
    text = re.sub("[WN]", lambda kind: f"{'w' * (kind[0] == 'W')}{next(numbers)}", text)
    shown = drawn((text[at : at + size] for at in range(0, len(text), size)), width=100)
    assert [word for word in re.findall(r"w?4\d{3}", text) if word not in shown] == []


def test_an_answer_that_looks_like_an_empty_list_item_is_shown():
    assert drawn(["The answer is:\n\n", "4217", "."]) == "The answer is:\n\n4217."
