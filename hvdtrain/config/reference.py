"""Rewrites the tables of docs/config.md from the schema: python -m hvdtrain.config.reference docs/config.md"""

import json
import sys
from pathlib import Path

from pydantic.fields import FieldInfo

from hvdtrain.config.loading import all_keys, is_section

_MARK = "<!-- The rest is generated from hvdtrain/config/schema.py. -->\n"


def key_tables() -> str:
    """Return a Markdown table of the keys of each section, with their defaults and meanings."""
    sections: dict[str, list[str]] = {}
    for path, field in all_keys():
        if not is_section(field):
            title = path[0] if len(path) > 1 else "Top level"
            sections.setdefault(title, []).append(_row(".".join(path), field))
    head = "| Key | Default | Meaning |\n|---|---|---|\n"
    return _MARK + "".join(f"\n## {name}\n\n{head}{''.join(rows)}" for name, rows in sections.items())


def _row(key: str, field: FieldInfo) -> str:
    meaning = " ".join(str(field.description).split())
    if field.is_required():
        default = "required"
    elif isinstance(field.json_schema_extra, dict):
        default = f"`{field.json_schema_extra['typed_as']}`"
    elif "[follows the data]" in meaning:  # the schema's value is replaced before a run starts
        default = "from the data"
    else:
        default = "`" + json.dumps(field.default).replace('"', "") + "`"
    return f"| `{key}` | {default} | {meaning} |\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(_MARK)[0] + key_tables())
