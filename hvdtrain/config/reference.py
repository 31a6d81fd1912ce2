"""Rewrites the tables of docs/config.md from the schema: python -m hvdtrain.config.reference docs/config.md"""

import json
import sys
from pathlib import Path

from hvdtrain.config.loading import all_keys, is_section

_MARK = "<!-- The rest is generated from hvdtrain/config/schema.py. -->\n"


def key_tables() -> str:
    sections: dict[str, list[str]] = {}
    for path, field in all_keys():
        if not is_section(field):
            default = "required" if field.is_required() else f"`{json.dumps(field.default).replace(chr(34), '')}`"
            row = f"| `{'.'.join(path)}` | {default} | {' '.join(str(field.description).split())} |\n"
            sections.setdefault(path[0] if path[1:] else "Top level", []).append(row)
    head = "| Key | Default | Meaning |\n|---|---|---|\n"
    return _MARK + "".join(f"\n## {name}\n\n{head}{''.join(rows)}" for name, rows in sections.items())


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(_MARK)[0] + key_tables())
