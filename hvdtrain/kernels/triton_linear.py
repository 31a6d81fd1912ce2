"""The Triton source of one product of a linear map, with a table for each species or one for all."""

from hvdtrain.kernels.operations import Factor, Product

BLOCK = 32  # of a table's rows or columns
TABLE_BLOCK = 16  # for its gradient, where a block of atoms' rows is a third dimension


def connection_body(product: Product) -> list[str]:
    (*_, components, height, width), wanted, adds = product
    if wanted is Factor.TABLES:
        return _table_gradient(components, height, width)
    if wanted is Factor.OUTPUTS:
        return _apply("inputs", height, "outputs", width, f"k[:, None] * {width} + n[None, :]", components, adds)
    return _apply("outputs", width, "inputs", height, f"k[:, None] + n[None, :] * {width}", components, adds)


def mix_shape(product: Product, atoms: int) -> tuple[int, int]:
    """Of its result."""
    own = product.map
    rows = own.height if product.wanted is Factor.TABLES else atoms * own.components
    return rows, own.height if product.wanted is Factor.INPUTS else own.width


def mix_body(product: Product) -> list[str]:
    """A program for each block of the result."""
    (*_, components, height, width), wanted, adds = product
    atom_rows = f"atoms * {components}"
    rows, depth, columns, left, right, result = {
        Factor.OUTPUTS: (
            atom_rows,
            height,
            width,
            f"inputs + m * {height} + k",
            f"tables + j * {width} + n",
            "outputs",
        ),
        Factor.INPUTS: (atom_rows, width, height, f"outputs + m * {width} + k", f"tables + j + n * {width}", "inputs"),
        Factor.TABLES: (
            height,
            f"2 * {atom_rows}",
            width,
            f"inputs + m + k * {height}",
            f"outputs + j * {width} + n",
            "tables",
        ),
    }[wanted]
    return [
        f"if (tl.program_id(0) * {BLOCK} < {rows}) & (tl.program_id(1) * {BLOCK} < {columns}):",
        f"    m = tl.program_id(0) * {BLOCK} + tl.arange(0, {BLOCK})[:, None]",
        f"    n = tl.program_id(1) * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
        f"    total = tl.zeros(({BLOCK}, {BLOCK}), REAL)",
        "    start = 0 * atoms",
        f"    while start < {depth}:",
        f"        k, j = start + tl.arange(0, {BLOCK})[None, :], start + tl.arange(0, {BLOCK})[:, None]",
        f"        left = tl.load({left}, (m < {rows}) & (k < {depth}), 0)",
        f"        right = tl.load({right}, (j < {depth}) & (n < {columns}), 0)",
        '        total += tl.dot(left, right, input_precision="ieee")',
        f"        start += {BLOCK}",
        f"    place, live = {result} + m * {columns} + n, (m < {rows}) & (n < {columns})",
        f"    tl.store(place, {'tl.load(place, live, 0) + ' * adds}total * {height**-0.5!r}, live)",
    ]


def _apply(read: str, depth: int, written: str, count: int, entry: str, components: int, adds: bool) -> list[str]:
    """A program for each atom and block of what is written."""
    rows = range(components)
    return [
        "atom = tl.program_id(0).to(tl.int64)",
        f"n = tl.program_id(1) * {BLOCK} + tl.arange(0, {BLOCK})",
        f"table = tables + tl.load(species + atom) * {depth * count}",
        f"result = {written} + atom * {components * count} + n",
        f"if tl.program_id(1) * {BLOCK} < {count}:",
        *(f"    s{m} = tl.load(result + {m * count}, n < {count * adds}, 0)" for m in rows),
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
