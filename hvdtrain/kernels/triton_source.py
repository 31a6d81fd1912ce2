"""The Triton source of a network's kernels: GPU loops around the same formulas as the C kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from hvdtrain.kernels import formulas
from hvdtrain.kernels.expressions import Expression, Value, in_order
from hvdtrain.kernels.formulas import FIRST_RECEIVES, FIRST_SENDS, HARMONICS, SECOND_SENDS, WEIGHTS, Program
from hvdtrain.kernels.harmonics import Term
from hvdtrain.kernels.layout import Degrees, LayerLayout, Layout
from hvdtrain.kernels.operations import Convolution, Expansion, Gate, Phase, Silu

ROW_BLOCK = 256
_THREADS = 128  # of a convolution's program, each with one channel of one edge

_SPELLING = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "negate": "-{}",
    "inverse_root": "1 / tl.sqrt({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "tanh": "2 / (1 + tl.exp(-2 * {})) - 1",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "below_one": "({} < 1).to(REAL)",
}


def module_source(layout: Layout, terms: Mapping[Degrees, Sequence[Term]], real_bytes: int) -> str:
    """Kernels are named as in `c_source`."""
    lines = ["import triton", "import triton.language as tl", f"REAL = tl.constexpr(tl.float{8 * real_bytes})"]
    lines += _row_by_row(Expansion.stem, formulas.expansion(layout), channels=1)
    lines += _row_by_row(Silu.stem, formulas.silu(), channels=1)
    paths = {degrees: formulas.path(degrees, terms[degrees]) for degrees in layout.degrees}
    for layer in dict.fromkeys(layout.layers):
        lines += _row_by_row(Gate(layer).name(layout), formulas.gate(layer), layout.channels)
        for place, phase in enumerate(Phase):
            programs = [paths[path.degrees][place] for path in layer.paths]
            lines += _Convolution(layout, layer, phase).source(f"{Convolution(layer).name(layout)}_{phase}", programs)
    return "\n".join(lines) + "\n"


def lanes(channels: int) -> int:
    return 1 << (channels - 1).bit_length()


class _Printer:
    """Collects statements, and names each distinct right-hand side once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def name(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return self._names[text]

    def value(self, result: Value, load: Callable[[int, int], str]) -> str:
        names: dict[Value, str] = {}

        def of(value: Value) -> str:
            # A bare literal could be rounded to float32.
            return names[value] if isinstance(value, Expression) else self.name(f"tl.full((), {float(value)!r}, REAL)")

        for step in in_order([result], set()):
            if step.operation == "load":
                names[step] = load(*step.arguments)
            else:
                names[step] = self.name(_SPELLING[step.operation].format(*map(of, step.arguments)))
        return of(result)


def _function(name: str, counts: Sequence[str], pointers: Sequence[str], body: Sequence[str]) -> Iterator[str]:
    # Otherwise Triton compiles anew whenever a count is or is not a multiple of 16.
    yield f"@triton.jit(do_not_specialize={list(counts)})"
    yield f"def {name}({', '.join([*counts, *pointers])}):"
    yield from (f"    {line}" for line in body)


def _row_by_row(name: str, programs: Sequence[Program], channels: int) -> Iterator[str]:
    sizes = [len(array) for array in (*programs[1].results, *programs[0].results)]
    for phase, program in zip(Phase, programs, strict=True):
        printer = _Printer()

        def place(array: int, position: int, program: Program = program) -> str:
            return f"a{array} + row * {sizes[program.shaped_like[array]] * channels} + {position * channels} + c"

        def load(array: int, position: int, printer: _Printer = printer) -> str:
            return printer.name(f"tl.load({place(array, position)}, live, 1)")

        printer.lines += [
            f"item = tl.program_id(0).to(tl.int64) * {ROW_BLOCK} + tl.arange(0, {ROW_BLOCK})",
            f"row, c, live = item // {channels}, item % {channels}, item < items",
        ]
        for array, results in enumerate(program.results, program.reads):
            for position, result in enumerate(results):
                value = printer.value(result, load)
                printer.lines.append(f"tl.store({place(array, position)}, {value}, live)")
        pointers = [f"a{n}" for n in range(len(program.shaped_like))]
        yield from _function(f"{name}_{phase}", ["items"], pointers, printer.lines)


class _Convolution:
    """One program for each atom, which walks over its pairs and is always the formula's first atom.

    So sums stay in registers, there are no atomic additions, and results are the same on every run. Where the atom
    is really the second of a pair, odd harmonics change sign, and the pair's own gradients are left to the first.
    """

    def __init__(self, layout: Layout, layer: LayerLayout, phase: Phase) -> None:
        self._layer, self._channels, self._harmonics = layer, layout.channels, (layout.l_max + 1) ** 2
        sizes = {True: 2 + len(layer.sources), False: len(layer.targets)}
        self._like_inputs = phase.array_groups
        self._starts = [sum(sizes[kind] for kind in self._like_inputs[:n]) for n in range(len(self._like_inputs) + 1)]
        self._printer = _Printer()
        self._before_loop: dict[str, str] = {}

    def source(self, name: str, programs: Sequence[Program]) -> Iterator[str]:
        printer, width = self._printer, lanes(self._channels)
        tile = max(1, _THREADS // width)
        sums: dict[str, str] = {}  # by address
        harmonic_sums = defaultdict(list)
        for number, program in enumerate(programs):
            for array, results in enumerate(program.results, program.reads):
                role = program.shaped_like[array]
                for position, result in enumerate(
                    results if role in (HARMONICS, WEIGHTS, FIRST_SENDS, FIRST_RECEIVES) else ()
                ):
                    value = printer.value(result, lambda a, p, n=number, of=program: self._load(n, of, a, p))  # type: ignore[misc]
                    address = self._address(number, program, array, position)
                    if role == HARMONICS:
                        harmonic_sums[address].append(value)
                    elif role == WEIGHTS:
                        printer.lines.append(f"tl.store({address}, {value}, live & is_first)")
                    else:
                        printer.lines.append(
                            f"{sums.setdefault(address, f's{len(sums)}')} += tl.where(live, {value}, 0)"
                        )
        for address, values in harmonic_sums.items():
            total = f"tl.sum(tl.where(live, {' + '.join(values)}, 0), 1, keep_dims=True)"
            printer.lines.append(f"tl.store({address}, {total}, present & is_first)")

        body = [
            "atom = tl.program_id(0).to(tl.int64)",
            f"c = tl.arange(0, {width})[None, :]",
            f"used = c < {self._channels}",
            "cursor, end = tl.load(starts + atom), tl.load(starts + atom + 1)",
            *(f"{variable} = tl.load({address}, used, 0)" for address, variable in self._before_loop.items()),
            *(f"{variable} = tl.zeros(({tile}, {width}), REAL)" for variable in sums.values()),
            "while cursor < end:",
            f"    slot = cursor + tl.arange(0, {tile})[:, None]",
            "    present = slot < end",
            "    live = present & used",
            "    visit = tl.load(visits + slot, present, 0)",  # a position in the flattened pair index
            "    is_first = visit < pairs",
            "    pair = tl.where(is_first, visit, visit - pairs)",
            "    other = tl.load(index + tl.where(is_first, visit + pairs, pair), present, 0)",
            "    sign = tl.where(is_first, 1, -1).to(REAL)",
            *(f"    {line}" for line in printer.lines),
            f"    cursor += {tile}",
            *(
                f"tl.store({address}, tl.sum({variable}, 0, keep_dims=True), used)"
                for address, variable in sums.items()
            ),
        ]
        pointers = ["index", "starts", "visits", *(f"a{n}" for n in range(self._starts[-1]))]
        return _function(name, ["pairs"], pointers, body)

    def _address(self, number: int, program: Program, array: int, position: int) -> str:
        layer, channels, role = self._layer, self._channels, program.shaped_like[array]
        path = layer.paths[number]
        # A group shaped like the inputs has four of the formula's arrays, and one like the outputs has two.
        groups = [n for n, like_inputs in enumerate(self._like_inputs) for _ in range(4 if like_inputs else 2)]
        start = self._starts[groups[array]]
        atom = "atom" if role in (FIRST_SENDS, FIRST_RECEIVES) else "other"
        if role == HARMONICS:
            return f"a{start} + pair * {self._harmonics} + {path.harmonic**2 + position}"
        if role == WEIGHTS:
            return f"a{start + 1} + pair * {len(layer.paths) * channels} + {number * channels} + c"
        if role in (FIRST_SENDS, SECOND_SENDS):
            array, stride = start + 2 + layer.sources.index(path.source), path.source.components * channels
            return f"a{array} + {atom} * {stride} + {position * channels} + c"
        siblings = layer.paths_to(path.target)
        array, width = start + layer.targets.index(path.target), len(siblings) * channels
        offset = position * width + siblings.index(path) * channels
        return f"a{array} + {atom} * {path.target.components * width} + {offset} + c"

    def _load(self, number: int, program: Program, array: int, position: int) -> str:
        address, role = self._address(number, program, array, position), program.shaped_like[array]
        if role in (FIRST_SENDS, FIRST_RECEIVES):
            return self._before_loop.setdefault(address, f"own{len(self._before_loop)}")
        if role != HARMONICS:
            return self._printer.name(f"tl.load({address}, live, 0)")
        odd = self._layer.paths[number].harmonic % 2
        return self._printer.name(f"tl.load({address}, present, 0)" + " * sign" * odd)
