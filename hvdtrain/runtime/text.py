"""Users' text: how their bytes become text, and how that text is shown in a message.

Decoding follows the web's rule. Text is UTF-8 unless a byte order mark says UTF-16, and a byte that does not fit
becomes U+FFFD, which does no harm in a comment.
"""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings


def decoded(content: bytes) -> str:
    """Return a user's bytes as text, with their line ends as they are."""
    text, _ = webencodings.decode(content, "utf-8")
    return text


def decoded_blocks(blocks: Iterable[bytes]) -> Iterator[str]:
    """Return the text of a user's file a block at a time. A character may lie across two blocks."""
    texts, _ = webencodings.iter_decode(blocks, "utf-8")
    return texts


def read_text(path: Path) -> str:
    """Return the text of a user's small file, with every line ending in a line feed alone."""
    return io.StringIO(decoded(path.read_bytes()), newline=None).read()


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 frame" or "2,000 frames"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def visible(text: str) -> str:
    """Return the text with control characters spelt out, so that a name from a file cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(map(_visible_character, text))


def _visible_character(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return character.encode("unicode_escape").decode()


def shortened(text: str, length: int = 80) -> str:
    """Return the start of a user's text, for one line of a message."""
    start = visible(text[:length]).replace("\n", "\\n")
    return start + "..." if len(text) > length else start
