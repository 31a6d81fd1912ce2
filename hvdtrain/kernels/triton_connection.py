"""The Triton source of the self-connection, for one irrep.

An atom has `components` rows of `height` inputs and of `width` outputs, and each species has a (height, width) table.
"""

from hvdtrain.kernels.generated import Connection

BLOCK = 32  # of a table's rows or columns
TABLE_BLOCK = 16  # for its gradient, where a block of atoms' rows is a third dimension


def connection_body(wanted: Connection, components: int, height: int, width: int) -> list[str]:
    if wanted is Connection.TABLES:
        return _table_gradient(components, height, width)
    if wanted is Connection.OUTPUTS:
        return _apply("inputs", height, "outputs", width, f"k[:, None] * {width} + n[None, :]", components)
    return _apply("outputs", width, "inputs", height, f"k[:, None] + n[None, :] * {width}", components)


def _apply(read: str, depth: int, written: str, count: int, entry: str, components: int) -> list[str]:
    """A program for each atom and block of what is written."""
    rows = range(components)
    return [
        "atom = tl.program_id(0).to(tl.int64)",
        f"n = tl.program_id(1) * {BLOCK} + tl.arange(0, {BLOCK})",
        f"table = tables + tl.load(species + atom) * {depth * count}",
        f"result = {written} + atom * {components * count} + n",
        f"if tl.program_id(1) * {BLOCK} < {count}:",
        *(f"    s{m} = tl.load(result + {m * count}, n < {count}, 0)" for m in rows),
        f"    for start in range(0, {depth}, {BLOCK}):",
        f"        k = start + tl.arange(0, {BLOCK})",
        f"        block = tl.load(table + {entry}, (k[:, None] < {depth}) & (n[None, :] < {count}), 0)",
        f"        row = {read} + atom * {components * depth} + k",
        *(f"        s{m} += tl.sum(tl.load(row + {m * depth}, k < {depth}, 0)[:, None] * block, 0)" for m in rows),
        *(f"    tl.store(result + {m * count}, s{m}, n < {count})" for m in rows),
    ]


def _table_gradient(components: int, height: int, width: int) -> list[str]:
    """A program for each species and block of its table, which sums in a fixed order. Every atom is there twice."""
    return [
        "kind = tl.program_id(0).to(tl.int64)",
        f"k = tl.program_id(1) * {TABLE_BLOCK} + tl.arange(0, {TABLE_BLOCK})",
        f"n = tl.program_id(2) * {TABLE_BLOCK} + tl.arange(0, {TABLE_BLOCK})",
        f"if (tl.program_id(1) * {TABLE_BLOCK} < {height}) & (tl.program_id(2) * {TABLE_BLOCK} < {width}):",
        f"    total = tl.zeros(({BLOCK}, {TABLE_BLOCK}, {TABLE_BLOCK}), REAL)",
        "    start = 0 * kind",
        "    while start < 2 * atoms:",
        f"        atom = start + tl.arange(0, {BLOCK})[:, None]",
        "        own = tl.load(species + atom % atoms, atom < 2 * atoms, -1) == kind",
        "        if tl.max(own.to(tl.int32)) > 0:",
        f"            for m in range({components}):",
        f"                row = atom * {components} + m",
        f"                left = tl.load(inputs + row * {height} + k[None, :], own & (k[None, :] < {height}), 0)",
        f"                right = tl.load(outputs + row * {width} + n[None, :], own & (n[None, :] < {width}), 0)",
        "                total += left[:, :, None] * right[:, None, :]",
        f"        start += {BLOCK}",
        f"    place = tables + kind * {height * width} + k[:, None] * {width} + n[None, :]",
        f"    tl.store(place, tl.sum(total, 0), (k[:, None] < {height}) & (n[None, :] < {width}))",
    ]
