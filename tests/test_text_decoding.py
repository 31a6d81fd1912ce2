"""Users' bytes as text, whole and in blocks."""

import codecs

import pytest

from hvdtrain.data.reading import opening
from hvdtrain.runtime.text import decoded, read_text

TEXT = "a = 3.6 Å\r\n𝜎 → 0\rend\n"
ENCODED = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": codecs.BOM_UTF8 + TEXT.encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
}


@pytest.mark.parametrize("encoding", ENCODED)
def test_all_encodings_read_alike_wherever_a_block_ends(tmp_path, encoding):
    content = ENCODED[encoding]
    (tmp_path / "file").write_bytes(content)
    single_bytes = [bytes([byte]) for byte in content]
    assert decoded(content) == TEXT
    assert read_text(tmp_path / "file") == "a = 3.6 Å\n𝜎 → 0\nend\n"
    assert list(opening.as_text(single_bytes)) == ["a = 3.6 Å\n", "𝜎 → 0\n", "end\n"]


def test_a_latin_1_byte_spoils_nothing_around_it():
    content = "# 3.6 Å\n1\n".encode("latin-1")
    assert decoded(content) == opening.as_text([content]).read() == "# 3.6 \ufffd\n1\n"
