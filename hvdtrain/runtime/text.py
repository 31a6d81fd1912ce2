"""The one way in which users' bytes become text: pass `encoding=USER_TEXT` to `open` or `bytes.decode`.

It is the web's rule. Text is UTF-8 unless a byte order mark says UTF-16, and a byte that does not fit becomes
U+FFFD, which does no harm in a comment.
"""

import codecs

import webencodings

USER_TEXT = "hvdtrain_user_text"


class _Decoder(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "replace") -> None:
        self.reset()

    def reset(self) -> None:
        self._decoder = webencodings.IncrementalDecoder("utf-8")

    def decode(self, input: bytes, final: bool = False) -> str:  # type: ignore[override]
        return self._decoder.decode(bytes(input), final)


def _decode(content: bytes, errors: str = "replace") -> tuple[str, int]:
    return _Decoder().decode(content, final=True), len(content)


_CODEC = codecs.CodecInfo(codecs.utf_8_encode, _decode, incrementaldecoder=_Decoder, name=USER_TEXT)  # type: ignore[arg-type]
codecs.register({USER_TEXT: _CODEC}.get)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def visible(text: str) -> str:
    """The text with control characters spelt out, so that a name from a file cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, length: int = 80) -> str:
    """The start of a user's text, for one line of a message."""
    start = visible(text[:length]).replace("\n", "\\n")
    return start + "..." if len(text) > length else start
