"""The C source of a network's kernels: loops around the formulas."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.resources import files

from hvdtrain.kernels import formulas
from hvdtrain.kernels.expressions import Expression, Value, in_order
from hvdtrain.kernels.formulas import (
    FIRST_RECEIVES,
    FIRST_SENDS,
    HARMONICS,
    SECOND_RECEIVES,
    SECOND_SENDS,
    WEIGHTS,
    Program,
)
from hvdtrain.kernels.harmonics import Term
from hvdtrain.kernels.layout import Degrees, LayerLayout, Layout
from hvdtrain.kernels.operations import Convolution, Expansion, Gate, Phase, SelfConnection, Silu

# Ends the name of a convolution that leaves out the harmonics' gradient, which only forces need.
WITHOUT_GEOMETRY = "_without_geometry"

_SPELLING = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "negate": "-{}",
    "inverse_root": "1 / MATH(sqrt)({})",
    "sin": "MATH(sin)({})",
    "cos": "MATH(cos)({})",
    "tanh": "MATH(tanh)({})",
    "sigmoid": "1 / (1 + exponential(-{}))",
    "below_one": "(real)({} < 1)",
}


def library_source(layout: Layout, terms: Mapping[Degrees, Sequence[Term]], real_bytes: int) -> str:
    """Entry points are named `<operation>_<phase>`."""
    lines = [
        f"#define REAL_BYTES {real_bytes}",
        f"#define CHANNELS {layout.channels}",
        f"#define L_MAX {layout.l_max}",
        f"#define HARMONICS {(layout.l_max + 1) ** 2}",
        *(files(__package__).joinpath(name).read_text() for name in ("support.h", "product.h")),
        *_row_by_row(Expansion.stem, formulas.expansion(layout), by_channel=False),
        *_row_by_row(Silu.stem, formulas.silu(), by_channel=False),
    ]
    for degrees in layout.degrees:
        for phase, program in zip(Phase, formulas.path(degrees, terms[degrees]), strict=True):
            lines += _path(degrees, phase, program)
            lines += (
                _path(degrees, phase + WITHOUT_GEOMETRY, program.without_first_result())
                if phase is not Phase.FORWARD
                else ()
            )
    for layer in dict.fromkeys(layout.layers):
        lines += _row_by_row(Gate(layer).name(layout), formulas.gate(layer), by_channel=True)
        lines += _mix_by_species(SelfConnection(layer).name(layout), layer)
        for phase in Phase:
            for suffix in ("", WITHOUT_GEOMETRY) if phase is not Phase.FORWARD else ("",):
                lines += _convolution(Convolution(layer).name(layout), phase, suffix, layer, layout.channels)
    return "\n".join(lines) + "\n"


def _statements(program: Program, place: Callable[[int, int], str], assign: Callable[[int], str]) -> Iterator[str]:
    """Each result is stored as soon as it is known, which frees its register."""
    names: dict[Expression, str] = {}
    seen: set[Expression] = set()

    def name(value: Value) -> str:
        return names[value] if isinstance(value, Expression) else f"(real){float(value)!r}"

    for array, results in enumerate(program.results, program.reads):
        for position, result in enumerate(results):
            for step in in_order([result], seen):
                if step.operation == "load":
                    text = place(*step.arguments)
                else:
                    text = _SPELLING[step.operation].format(*map(name, step.arguments))
                names[step] = f"v{len(names)}"
                yield f"__auto_type {names[step]} = {text};"
            yield f"{place(array, position)} {assign(array)} {name(result)};"


def _row_by_row(name: str, programs: Sequence[Program], by_channel: bool) -> Iterator[str]:
    """A formula for each row, or for each channel of each row. The compiler vectorises the inner loop."""
    sizes = [len(array) for array in (*programs[1].results, *programs[0].results)]
    for phase, program in zip(Phase, programs, strict=True):

        def place(array: int, position: int, program: Program = program) -> str:
            offset = f"row * {sizes[program.shaped_like[array]]} + {position}"
            return f"a{array}[({offset}) * CHANNELS + c]" if by_channel else f"a{array}[{offset}]"

        loops = ["for (int64_t row = begin; row < end; row++)"]
        loops += ["for (int c = 0; c < CHANNELS; c++)"] if by_channel else []
        yield f"KERNEL({name}_{phase}) {{ FOR_SHARES(rows) {{"
        yield from (f"real *a{n} = arrays[{n}];" for n in range(len(program.shaped_like)))
        yield from (*loops[:-1], "#pragma omp simd", loops[-1], "{")
        yield from _statements(program, place, lambda _: "=")
        yield "}}}"


def _path_name(degrees: Degrees, phase: str) -> str:
    return f"path_{'_'.join(map(str, degrees))}_{phase}"


def _path(degrees: Degrees, phase: str, program: Program) -> Iterator[str]:
    """One path over a tile of pairs. Paths with equal degrees share it, which keeps compiling quick."""
    source, _, target = (2 * degree + 1 for degree in degrees)
    starts = {  # where a visit's values begin, and whether this thread may write them
        HARMONICS: ("visit.pair * HARMONICS", ""),
        WEIGHTS: ("visit.pair * weight_width", "visit.owns_first"),
        FIRST_SENDS: (f"visit.first * {source} * CHANNELS", "visit.owns_first"),
        SECOND_SENDS: (f"visit.second * {source} * CHANNELS", "visit.owns_second"),
        FIRST_RECEIVES: (f"visit.first * {target} * message_width", "visit.owns_first"),
        SECOND_RECEIVES: (f"visit.second * {target} * message_width", "visit.owns_second"),
    }

    def place(array: int, position: int) -> str:
        role = program.shaped_like[array]
        if role == HARMONICS:
            index = degrees[1] ** 2 + position
            return f"a{array}[{index}]" if array < program.reads else f"harmonic_sums[n][{index}]"
        width = "message_width" if role >= FIRST_RECEIVES else "CHANNELS"
        return f"VECTOR_AT(a{array} + {position} * {width} + c)"

    yield (
        f"static __attribute__((noinline)) void {_path_name(degrees, phase)}(const Visit *tile, int count, "
        "int64_t weight_width, int64_t message_width, real *spare, vector (*harmonic_sums)[HARMONICS], "
        "real *const *arrays) {"
    )
    yield "for (int n = 0; n < count; n++) { Visit visit = tile[n];"
    for array, role in enumerate(program.shaped_like):
        offset, owned = starts[role]
        if array < program.reads:
            yield f"const real *a{array} = arrays[{array}] + {offset};"
        elif owned:
            yield f"real *a{array} = {owned} ? arrays[{array}] + {offset} : spare;"
    yield "for (int c = 0; c < CHANNELS; c += LANES) {"
    # A path strides through the weights, which the processor does not foresee.
    for array, role in enumerate(program.shaped_like):
        if role == WEIGHTS:
            yield f"__builtin_prefetch(a{array} + TILE * weight_width + c, {int(array >= program.reads)}, 2);"
    yield from _statements(program, place, lambda n: "=" if program.shaped_like[n] == WEIGHTS else "+=")
    yield "}}}"


def _convolution(name: str, phase: Phase, suffix: str, layer: LayerLayout, channels: int) -> Iterator[str]:
    """The forward arrays are harmonics, weights, the features of each source and each target's messages."""
    inputs = [0, channels * len(layer.paths), *(channels * source.components for source in layer.sources)]
    outputs = [channels * target.components * len(layer.paths_to(target)) for target in layer.targets]
    groups = [inputs if like_inputs else outputs for like_inputs in phase.array_groups]
    read, with_harmonics = 1 + list(Phase).index(phase), phase is not Phase.FORWARD and not suffix
    starts = [sum(map(len, groups[:n])) for n in range(len(groups))]

    yield f"KERNEL({name}_{phase}{suffix}) {{ FOR_SHARES(rows) {{"
    for group, start in zip(groups[read:], starts[read:], strict=True):
        for n in range(2 if group is inputs else 0, len(group)):
            yield f"clear_rows(arrays[{start + n}], {group[n]}, begin, end);"
    yield f"real spare[{max(inputs[2:] + outputs)}] = {{0}}; Visit tile[TILE]; int64_t next = 0;"
    yield "for (int count; (count = next_tile(tile, &next, others, index, begin, end));) {"
    # Harmonics are shared by all channels and paths. Their gradients stay vectors until the tile ends.
    yield f"vector harmonic_sums[TILE][HARMONICS]{' = {0}' if with_harmonics else ''};"
    for n, path in enumerate(layer.paths):
        siblings = layer.paths_to(path.target)
        pointers = []
        for group, start in zip(groups, starts, strict=True):
            if group is inputs:
                pointers += [f"arrays[{start}]", f"arrays[{start + 1}] + {n * channels}"]
                pointers += [f"arrays[{start + 2 + layer.sources.index(path.source)}]"] * 2
            else:
                array = start + layer.targets.index(path.target)
                pointers += [f"arrays[{array}] + {siblings.index(path) * channels}"] * 2
        yield (
            f"{_path_name(path.degrees, phase + suffix)}(tile, count, {inputs[WEIGHTS]}, {len(siblings) * channels}, "
            f"spare, harmonic_sums, (real *[]){{{', '.join(pointers)}}});"
        )
    if with_harmonics:
        yield "for (int n = 0; n < count; n++) for (int j = 0; tile[n].owns_first && j < HARMONICS; j++)"
        yield f"arrays[{starts[read]}][tile[n].pair * HARMONICS + j] = lane_sum(&harmonic_sums[n][j]);"
    yield "}}}"


def _mix_by_species(name: str, layer: LayerLayout) -> Iterator[str]:
    """The forward arrays are the features, the tables and the outputs, each for every connected irrep."""
    # For each group of arrays that is written: its kind, and the products that it sums, each given as the
    # groups that hold its inputs, tables and outputs.
    written = {
        Phase.FORWARD: {2: ("outputs", [(0, 1, 2)])},
        Phase.BACKWARD: {3: ("inputs", [(3, 1, 2)]), 4: ("tables", [(0, 4, 2)])},
        Phase.DOUBLE_BACKWARD: {
            5: ("inputs", [(5, 4, 2)]),
            6: ("tables", [(3, 6, 2)]),
            7: ("outputs", [(3, 1, 7), (0, 4, 7)]),
        },
    }
    count = len(layer.connected)
    for phase in Phase:
        yield f"KERNEL({name}_{phase}) {{"
        for group, (kind, products) in written[phase].items():
            yield f"FOR_SHARES({'others' if kind == 'tables' else 'rows'}) {{"
            for n, irrep in enumerate(layer.connected):
                height = "CHANNELS" if kind == "tables" else irrep.components
                width = f"{layer.blocks_before_gate(irrep)} * CHANNELS"
                size = f"{height} * {'CHANNELS' if kind == 'inputs' else width}"
                yield f"clear_rows(arrays[{group * count + n}], {size}, begin, end);"
                for product in products:
                    arrays = ", ".join(f"arrays[{member * count + n}]" for member in product)
                    yield f"add_to_{kind}({arrays}, {irrep.components}, {width}, rows, index, begin, end);"
            yield "}"
        yield "}"
