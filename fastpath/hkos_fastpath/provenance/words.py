"""When two pieces of text name the same thing.

Text is cut into words and what lies between them, with a mark at every cut. A value appears in a
text if its marked form is a substring of the text's. So one linear search finds it, and never as
part of a longer address, path or number.
"""

import re
from decimal import Decimal

CUT, END = "\0", "\1"
"""The marks between two tokens, and between two texts."""

_BREAK = r"""\s,;'"`<>()\[\]{}|\u2018-\u201f\u00ab\u00bb\u3001-\u3011\uff08\uff09\uff0c\uff1a"""
_CURRENCY = r"$\u00a3\u00a5\u20ac"
_TOKEN = re.compile(
    rf"""[{_CURRENCY}](?=\d)
    | (?: [^{_BREAK}.:!?]++
        | [.:!?]++(?=[^{_BREAK}])                             # unless it ends a sentence
        | (?<=/)\.\.
        | (?<=\d),(?=\d)
        | (?<=\w)['\u2019](?=\w)(?!s[.:!?]?(?:[{_BREAK}]|$))  # o'brien, but not Bob's
      )++
    | [.:!?]{{4,}}+  # whole, or each of its marks would scan the rest
    | .""",
    re.VERBOSE | re.DOTALL,
)
_HOST = re.compile(r"(@|://)([A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++)(?![\w:.-]*+@)")
_SITE = re.compile(r"(https?://)?((?:[a-z0-9-]++\.)++[a-z]++)(/.*)?")


def folded(text: str) -> str:
    """With host names in lower case. The case of anything else may matter."""
    if "@" not in text and "://" not in text:
        return text
    return _HOST.sub(lambda found: found[1] + found[2].lower(), text)


def marked(text: str) -> bytes:
    # The marks are escaped, so that no text can forge a cut.
    text = folded(text).replace("\2", "\2b").replace(CUT, "\2c").replace(END, "\2e")
    return CUT.join(["", *_TOKEN.findall(text), ""]).encode(errors="surrogatepass")


def unmarked(data: bytes) -> str:
    return data.decode(errors="ignore").replace(CUT, "")


def needles(value: str | float) -> list[bytes]:
    """The marked form of each way to write `value`."""
    if not isinstance(value, str):
        return [marked(spelling) for spelling in _numerals(value)]
    if not any(map(str.isalnum, value)):
        # Prose is full of punctuation, and a full stop does not name the current folder.
        return [END.encode() + marked(value) + END.encode()]
    return [marked(spelling) for spelling in _addresses(folded(value))]


def _numerals(number: float) -> set[str]:
    exact = Decimal(repr(number))
    places = len(f"{exact:f}".partition(".")[2].rstrip("0"))
    padded = range(places, max(places, 2) + 1)
    return {repr(number), *(f"{exact:{commas}.{n}f}" for n in padded for commas in ("", ","))}


def _addresses(value: str) -> set[str]:
    if not (site := _SITE.fullmatch(value)):
        return {value}
    scheme, host, path = site.groups("")
    # Without `www.`, a bare host might be a file's name, such as notes.zip.
    web = host.startswith("www.")
    schemes = {scheme, ""} if scheme else {"", "http://", "https://"}
    paths = {"", "/"} if path in ("", "/") and (scheme or web) else {path}
    return {s + host + p for s in (schemes if web else {scheme}) for p in paths}
