"""Reading text files the same way, whichever editor or shell saved them."""

import codecs

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, to LF-ended lines.

    Raises ValueError for anything else: guessing a code page would garble text silently.
    """
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not valid {encoding.upper()}; save the file as UTF-8"
        ) from error
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not text; save the file as UTF-8")
    # Ctrl-Z is the end-of-file mark that some Windows tools still append.
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, the zero halves of ASCII characters give UTF-16 and its byte order away.
    if b"\0" in data and len(data) % 2 == 0:
        return "utf-16-be" if data[0::2].count(0) > data[1::2].count(0) else "utf-16-le"
    return "utf-8"
