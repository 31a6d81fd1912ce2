"""The Triton source of the mix and connection kernels, which are matrix products."""

from collections.abc import Iterator

from hvdtrain.kernels.kernel_types import ConnectionKernel, Factor, LinearKernel, MixKernel, Product
from hvdtrain.kernels.triton.printer import function_lines

TILE = 32  # the rows or columns that an instance takes at a time
TABLE_TILE = 16  # the same for a table's gradient, where the atoms are a third dimension
_ATOM_TILE = 8  # more would not fit in the registers
_FACTORS = [str(factor) for factor in Factor]


def mix_lines(kernel: MixKernel) -> Iterator[str]:
    """Yield a kernel whose grid's third axis picks the product."""
    calls = []
    for number, product in enumerate(kernel.products):
        function = f"_{kernel.name}_{number}"
        yield from function_lines(function, "atoms", _FACTORS, _mix_body(product))
        calls.append(f"if tl.program_id(2) == {number}:")
        calls.append(f"    {function}(atoms, {', '.join(_pointers(number))})")
    yield from function_lines(kernel.name, "atoms", _all_pointers(kernel), calls)


def connection_lines(kernel: ConnectionKernel) -> Iterator[str]:
    """Yield a kernel whose instances do all its products in turn."""
    calls = []
    for number, product in enumerate(kernel.products):
        function = f"_{kernel.name}_{number}"
        yield from function_lines(function, "atoms", ["species", *_FACTORS], _connection_body(product))
        calls.append(f"{function}(atoms, species, {', '.join(_pointers(number))})")
    yield from function_lines(kernel.name, "atoms", ["species", *_all_pointers(kernel)], calls)


def mix_shape(product: Product, atoms: int) -> tuple[int, int]:
    """Return the shape of a mix product's result."""
    linear = product.map
    if product.wanted is Factor.OUTPUTS:
        return atoms * linear.components, linear.width
    if product.wanted is Factor.INPUTS:
        return atoms * linear.components, linear.height
    return linear.height, linear.width


def _pointers(product_number: int) -> list[str]:
    return [f"{factor}{product_number}" for factor in Factor]


def _all_pointers(kernel: LinearKernel) -> list[str]:
    pointers = []
    for number in range(len(kernel.products)):
        pointers += _pointers(number)
    return pointers


def _mix_body(product: Product) -> list[str]:
    """Return the product (rows, depth) @ (depth, columns), with an instance for each tile of the result."""
    height, width = product.map.height, product.map.width
    atom_rows = f"atoms * {product.map.components}"
    if product.wanted is Factor.OUTPUTS:
        rows, depth, columns = atom_rows, str(height), width
        left = f"inputs + m * {height} + k"
        right = f"tables + j * {width} + n"
    elif product.wanted is Factor.INPUTS:
        rows, depth, columns = atom_rows, str(width), height
        left = f"outputs + m * {width} + k"
        right = f"tables + j + n * {width}"
    else:
        rows, depth, columns = str(height), f"2 * {atom_rows}", width
        left = f"inputs + m + k * {height}"
        right = f"outputs + j * {width} + n"
    earlier = "tl.load(place, live, 0) + " if product.adds else ""
    return [
        f"if (tl.program_id(0) * {TILE} < {rows}) & (tl.program_id(1) * {TILE} < {columns}):",
        f"    m = tl.program_id(0) * {TILE} + tl.arange(0, {TILE})[:, None]",
        f"    n = tl.program_id(1) * {TILE} + tl.arange(0, {TILE})[None, :]",
        f"    total = tl.zeros(({TILE}, {TILE}), REAL)",
        "    start = 0 * atoms",
        f"    while start < {depth}:",
        f"        k, j = start + tl.arange(0, {TILE})[None, :], start + tl.arange(0, {TILE})[:, None]",
        f"        left = tl.load({left}, (m < {rows}) & (k < {depth}), 0)",
        f"        right = tl.load({right}, (j < {depth}) & (n < {columns}), 0)",
        '        total += tl.dot(left, right, input_precision="ieee")',
        f"        start += {TILE}",
        f"    place, live = {product.wanted} + m * {columns} + n, (m < {rows}) & (n < {columns})",
        f"    tl.store(place, {earlier}total * {height**-0.5!r}, live)",
    ]


def _connection_body(product: Product) -> list[str]:
    """Return a product with a table for each species. Atoms' results have an instance for each atom and tile."""
    components, height, width = product.map.components, product.map.height, product.map.width
    if product.wanted is Factor.TABLES:
        return _table_gradient(components, height, width)
    if product.wanted is Factor.OUTPUTS:
        read = Factor.INPUTS
        depth, count = height, width
        entry = f"k[:, None] * {width} + n[None, :]"
    else:
        read = Factor.OUTPUTS
        depth, count = width, height
        entry = f"k[:, None] + n[None, :] * {width}"
    rows = range(components)
    kept = count if product.adds else 0  # how many columns start from what is there, and not from zero
    return [
        "atom = tl.program_id(0).to(tl.int64)",
        f"n = tl.program_id(1) * {TILE} + tl.arange(0, {TILE})",
        f"table = tables + tl.load(species + atom) * {depth * count}",
        f"result = {product.wanted} + atom * {components * count} + n",
        f"if tl.program_id(1) * {TILE} < {count}:",
        *(f"    s{m} = tl.load(result + {m * count}, n < {kept}, 0)" for m in rows),
        f"    for start in range(0, {depth}, {TILE}):",
        f"        k = start + tl.arange(0, {TILE})",
        f"        block = tl.load(table + {entry}, (k[:, None] < {depth}) & (n[None, :] < {count}), 0)",
        f"        row = {read} + atom * {components * depth} + k",
        *(f"        s{m} += tl.sum(tl.load(row + {m * depth}, k < {depth}, 0)[:, None] * block, 0)" for m in rows),
        *(f"    tl.store(result + {m * count}, s{m}, n < {count})" for m in rows),
    ]


def _table_gradient(components: int, height: int, width: int) -> list[str]:
    """Return the tables' gradient, with an instance for each species, share of the atoms and tile.

    Each share has tables of its own, so sums have a fixed order. The inputs and outputs hold every atom twice.
    """
    tiles_across = -(-width // TABLE_TILE)
    in_height = f"is_species & (k[None, :] < {height})"
    in_width = f"is_species & (n[None, :] < {width})"
    return [
        "wanted, share = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)",
        f"top = tl.program_id(2) // {tiles_across} * {TABLE_TILE}",
        f"k = top + tl.arange(0, {TABLE_TILE})",
        f"n = tl.program_id(2) % {tiles_across} * {TABLE_TILE} + tl.arange(0, {TABLE_TILE})",
        f"if top < {height}:",
        f"    total = tl.zeros(({_ATOM_TILE}, {TABLE_TILE}, {TABLE_TILE}), REAL)",
        f"    start = share * {_ATOM_TILE}",
        "    while start < 2 * atoms:",
        f"        atom = start + tl.arange(0, {_ATOM_TILE})[:, None]",
        "        is_species = tl.load(species + atom % atoms, atom < 2 * atoms, -1) == wanted",
        "        if tl.max(is_species.to(tl.int32)) > 0:",
        f"            for m in range({components}):",
        f"                row = atom * {components} + m",
        f"                left = tl.load(inputs + row * {height} + k[None, :], {in_height}, 0)",
        f"                right = tl.load(outputs + row * {width} + n[None, :], {in_width}, 0)",
        "                total += left[:, :, None] * right[:, None, :]",
        f"        start += tl.num_programs(1) * {_ATOM_TILE}",
        f"    table = tables + (share * tl.num_programs(0) + wanted) * {height * width}",
        f"    place = table + k[:, None] * {width} + n[None, :]",
        f"    tl.store(place, tl.sum(total, 0), (k[:, None] < {height}) & (n[None, :] < {width}))",
    ]
