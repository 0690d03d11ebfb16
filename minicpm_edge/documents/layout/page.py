"""What pdfium finds on one page: the text that can be seen, with its places, and how much of the page is pictures."""

import ctypes
import math
import unicodedata
from contextlib import closing
from functools import cached_property

import pypdfium2
from pypdfium2 import raw

from minicpm_edge.documents.layout.runs import TextRun
from minicpm_edge.documents.symbols import TICKED, UNTICKED, as_shown

# In radians. Italics lean by less.
_MOST_LEAN = 0.5
_WHITE, _PIXELS = 250, 1000
# A font often draws a ligature or a radical with the same shape as the usual characters, which are other tokens.
_USUAL = {code: unicodedata.normalize("NFKC", chr(code)) for code in (*range(0x2F00, 0x2FD6), *range(0xFB00, 0xFB07))}
_USUAL |= dict(
    zip(
        map(ord, "⼾⺟⺠⻁⻄⻅⻆⻉⻋⻑⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻧⻨⻩⻪⻫⻬⻭⻮⻯⻰⻲⻳"),
        "户母民虎西见角贝车長长门青韦页风飞食马骨鬼鱼鸟卤麦黄黾斉齐歯齿竜龙亀龟",
        strict=True,
    )
)
_USUAL |= {0: "\ufffd", 2: "-", 0xFFFE: "-"}  # The last two are a hyphen at a line's end.


def _is_white(characters: pypdfium2.PdfTextPage, at: int) -> bool:
    """pdfium says so of a gradient too."""
    red, green, blue, alpha = parts = [ctypes.c_uint() for _ in range(4)]
    is_known = raw.FPDFText_GetFillColor(characters, at, *parts)
    return bool(is_known) and (alpha.value == 0 or min(red.value, green.value, blue.value) >= _WHITE)


class Page:
    def __init__(self, document: pypdfium2.PdfDocument, index: int) -> None:
        self.runs: list[TextRun] = []
        self.turned = ""  # the text that does not run from left to right, such as a stamp
        self.has_hidden_text = self.has_ocr = False
        with closing(document[index]) as page:
            self._quarter_turns = page.get_rotation() // 90
            boxes = self._take_tick_boxes(document, page)
            # What was typed into a form, or onto a page, is no part of the page until it is flattened.
            if raw.FPDFPage_GetAnnotCount(page):
                raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
        with closing(document[index]) as page:
            self._page, self._bounds = page, page.get_bbox()
            self.has_objects, self.pictured = bool(raw.FPDFPage_CountObjects(page)), self._share_in_pictures()
            self._read_characters(page.get_textpage())
            if "_rendered" in vars(self):
                self._rendered.close()  # Left to the collector, it could be closed while another thread uses pdfium.
        self.runs += boxes

    def _placed(self, text: str, box: raw.FS_RECTF) -> TextRun:
        """A wide table's page is often stored on its side."""
        left, bottom, right, top = box.left, box.bottom, box.right, box.top
        for _ in range(self._quarter_turns):
            left, bottom, right, top = bottom, -right, top, -left
        return TextRun(text, left, right, (top + bottom) / 2, top - bottom)

    def _take_tick_boxes(self, document: pypdfium2.PdfDocument, page: pypdfium2.PdfPage) -> list[TextRun]:
        """Their state is drawn as lines, or as some letter of a symbol font, so they are hidden once it is read."""
        boxes, box = [], raw.FS_RECTF()
        for index in range(raw.FPDFPage_GetAnnotCount(page) if document.formenv else 0):
            field = raw.FPDFPage_GetAnnot(page, index)
            kind, flags = raw.FPDFAnnot_GetFormFieldType(document.formenv, field), raw.FPDFAnnot_GetFlags(field)
            is_box = kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
            if is_box and not flags & raw.FPDF_ANNOT_FLAG_HIDDEN and raw.FPDFAnnot_GetRect(field, box):
                boxes.append(
                    self._placed(TICKED if raw.FPDFAnnot_IsChecked(document.formenv, field) else UNTICKED, box)
                )
                raw.FPDFAnnot_SetFlags(field, flags | raw.FPDF_ANNOT_FLAG_HIDDEN)
            raw.FPDFPage_CloseAnnot(field)
        return boxes

    def _share_in_pictures(self) -> float:
        area, (left, bottom, right, top) = 0.0, self._bounds
        for each in self._page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_FORM]):
            # The bounds of a picture in a group are in the group's own units, so the group's stand in for them.
            if each.level == 0:
                outermost = each.get_bounds()
            if each.type == raw.FPDF_PAGEOBJ_IMAGE:
                area += (outermost[2] - outermost[0]) * (outermost[3] - outermost[1])
        return float(area / max(1, (right - left) * (top - bottom)))

    @cached_property
    def _rendered(self) -> pypdfium2.PdfBitmap:
        return self._page.render(scale=_PIXELS / max(self._page.get_size()), grayscale=True)

    def _is_blank(self, box: raw.FS_RECTF) -> bool:
        to_pixels = self._rendered.get_posconv(self._page).to_bitmap
        xs, ys = zip(to_pixels(box.left, box.top), to_pixels(box.right, box.bottom), strict=True)
        pixels = self._rendered.to_numpy()[max(0, min(ys)) : max(ys) + 1, max(0, min(xs)) : max(xs) + 1]
        return bool(pixels.min(initial=255) >= _WHITE)

    def _is_seen(self, characters: pypdfium2.PdfTextPage, at: int, box: raw.FS_RECTF) -> bool:
        left, bottom, right, top = self._bounds
        if box.right < left or box.left > right or box.top < bottom or box.bottom > top:
            return False
        mode = raw.FPDFTextObj_GetTextRenderMode(raw.FPDFText_GetTextObject(characters, at))
        if mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE and self.pictured:
            self.has_ocr = True  # Recognized text lies invisibly over its scan.
            return True
        return not ((mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE or _is_white(characters, at)) and self._is_blank(box))

    def _read_characters(self, characters: pypdfium2.PdfTextPage) -> None:
        """pdfium's own lines follow the order of drawing, and may glue one cell's digits to the next's."""
        runs, box, handle, font = self.runs, raw.FS_RECTF(), characters.raw, ctypes.create_string_buffer(128)
        is_turned, is_seen, is_after_a_break = False, None, False
        for at in range(characters.count_chars()):
            code = raw.FPDFText_GetUnicode(handle, at)
            character = _USUAL.get(code) or chr(code)
            if 0xF020 <= code <= 0xF0FF:
                raw.FPDFText_GetFontInfo(handle, at, font, len(font), None)
                character = as_shown(character, font.value.decode("latin-1"))
            if character.isspace():
                if is_turned:
                    self.turned += character.replace("\r", "")
                elif runs and is_seen and character not in "\r\n":
                    runs[-1].text += " "
                is_seen = None  # It is found once for each word.
                is_after_a_break = character in "\r\n"
                continue
            raw.FPDFText_GetLooseCharBox(handle, at, box)
            if not (is_seen := self._is_seen(characters, at, box) if is_seen is None else is_seen):
                self.has_hidden_text = True
                continue
            run = self._placed(character, box)
            # After raised text pdfium reports a line break, whether or not there is a space.
            if is_after_a_break and runs and run.left - runs[-1].right > run.height / 8:
                runs[-1].text = runs[-1].text.rstrip() + " "
            is_after_a_break = False
            if not (runs and not is_turned and runs[-1].extend(run)):
                angle = raw.FPDFText_GetCharAngle(handle, at) + self._quarter_turns * math.pi / 2
                if is_turned := math.cos(angle) < math.cos(_MOST_LEAN):
                    self.turned += character
                else:
                    runs.append(run)
