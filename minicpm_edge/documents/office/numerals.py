"""A list item's number in each style. The styles have Word's names."""

import re
from string import ascii_lowercase

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10, "ix": 9, "v": 5}
_ROMAN |= {"iv": 4, "i": 1}
_CHINESE, _CHINESE_LEGAL = ("零一二三四五六七八九", "十百千"), ("零壹贰叁肆伍陆柒捌玖", "拾佰仟")
_WORDS = "One Two Three Four Five Six Seven Eight Nine Ten Eleven Twelve Thirteen Fourteen Fifteen Sixteen"
_ORDINALS = "First Second Third Fourth Fifth Sixth Seventh Eighth Ninth Tenth Eleventh Twelfth Thirteenth Fourteenth"
# Past the end of these, a number is written in digits.
_SERIES = {
    "decimalEnclosedCircle": "①②③④⑤⑥⑦⑧⑨⑩⑪⑫⑬⑭⑮⑯⑰⑱⑲⑳",
    "decimalEnclosedCircleChinese": "①②③④⑤⑥⑦⑧⑨⑩",
    "ideographTraditional": "甲乙丙丁戊己庚辛壬癸",
    "ideographZodiac": "子丑寅卯辰巳午未申酉戌亥",
    "aiueoFullWidth": "アイウエオカキクケコサシスセソタチツテト",
    "irohaFullWidth": "イロハニホヘトチリヌルヲワカヨタレソツネ",
    "ganada": "가나다라마바사아자차카타파하",
    "russianLower": "абвгдежзиклмнопрстуфхцчшщыэюя",
    "russianUpper": "АБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩЫЭЮЯ",
    "cardinalText": _WORDS.split(),
    "ordinalText": _ORDINALS.split(),
}


def _roman(number: int) -> str:
    text = ""
    for letters, value in _ROMAN.items():
        times, number = divmod(number, value)
        text += letters * times
    return text


def _chinese(number: int, digits: str, units: str) -> str:
    places = zip(map(int, f"{number:04}"), [*reversed(units), ""], strict=True)
    text = "".join(digits[digit] + unit if digit else digits[0] for digit, unit in places)
    return re.sub("^一十", "十", re.sub("零+", "零", text).strip("零"))


def numeral(number: int, style: str | None) -> str:
    if not 0 < number < 4000:
        return str(number)
    match style:
        case "lowerLetter" | "upperLetter":
            letters = ascii_lowercase[(number - 1) % 26] * ((number + 25) // 26)
            return letters.upper() if style == "upperLetter" else letters
        case "lowerRoman" | "upperRoman":
            return _roman(number).upper() if style == "upperRoman" else _roman(number)
        case "chineseCounting" | "chineseCountingThousand" | "japaneseCounting" | "taiwaneseCountingThousand":
            return _chinese(number, *_CHINESE)
        case "chineseLegalSimplified":
            return _chinese(number, *_CHINESE_LEGAL)
        case "ideographDigital" | "taiwaneseCounting":
            return "".join("〇一二三四五六七八九"[int(digit)] for digit in str(number))
        case "decimalZero":
            return f"{number:02}"
        case "ordinal":
            return f"{number}{'th' if number % 100 // 10 == 1 else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"
    series = _SERIES.get(style or "", "")
    return series[number - 1] if number <= len(series) else str(number)
