"""Our extended XYZ reader, against ASE's writer and against files as people save them."""

import bz2
import gzip
import lzma
import random
import re
from itertools import pairwise

import numpy as np
import pytest

from hvdtrain import InputError
from hvdtrain.data.reading.xyz import extxyz
from hvdtrain.data.reading.xyz.header import parse_header
from tests import samples
from tests.data_tools import expected, load, stored
from tests.harness import assert_close

FRAMES = samples.mixed_frames(9, seed=5)


@pytest.fixture
def text(tmp_path):
    return samples.write(tmp_path / "plain.xyz", FRAMES).read_text()


def alternating(pattern, spellings):
    def change(text):
        turns = iter(spellings * 99)
        return re.sub(pattern, lambda _: next(turns), text)

    return change


VARIANTS = {
    "ase": str,
    "mace": lambda t: re.sub(r"\b(energy=|forces:|stress=)", r"REF_\1", t),
    "gap": lambda t: re.sub(r"\b(energy=|forces:|stress=)", r"dft_\1", t).replace("forces:", "force:"),
    "gpumd": lambda t: t.replace("energy=", "Energy = ").replace("forces:", "force:").replace(' pbc="T T T"', ""),
    "upper case": lambda t: t.upper(),
    "lower case": lambda t: t.lower(),
    "case differs between frames": alternating("energy=", ["energy=", "Energy=", "ENERGY=", "ref_Energy="]),
    "crlf": lambda t: t.replace("\n", "\r\n"),
    "cr": lambda t: t.replace("\n", "\r"),
    "bom": lambda t: "\ufeff" + t,
    "concatenated boms": lambda t: re.sub(r"(?m)^(\d+)$", "\ufeff\\1", t),
    "utf-16": lambda t: t.encode("utf-16"),
    "latin-1 comment": lambda t: t.replace(" pbc=", ' note="1 Å" pbc=').encode("latin-1"),
    "tabs": lambda t: re.sub(" +", "\t", t),
    "blank lines": lambda t: re.sub(r"(?m)^(\d+)$", r"\n \n  \1 ", t) + "\n\n",
    "no final newline": str.rstrip,
    "single quotes": lambda t: t.replace('"', "'"),
    "braces": lambda t: re.sub(r'"(.*?)"', r"{\1}", t),
    "lists": lambda t: re.sub(r'"(.*?)"', lambda m: f"[{', '.join(m[1].split())}]", t),
    "no quotes": lambda t: t.replace('"', ""),
    "fortran exponents": lambda t: re.sub(r"(\.\d+)(?![\de])", r"\1D+00", t),
    "decoys": lambda t: t.replace(" pbc=", r""" empty= note="energy=9 \" x" it's pbc="""),
    "gzip": lambda t: gzip.compress(t.encode()),
    "bzip2": lambda t: bz2.compress(t.encode()),
    "xz": lambda t: lzma.compress(t.encode()),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_dialects_and_ways_of_saving_give_the_same_frames(tmp_path, text, variant):
    content = VARIANTS[variant](text)
    path = tmp_path / "frames.dat"  # the name tells nothing
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert_close(stored(load(path).train), [expected(atoms) for atoms in FRAMES])


GOOD = """2
Properties=species:S:1:pos:R:3:forces:R:3 energy=-1.5 pbc="F F F"
H 0 0 0 0.1000 0 0.1000
H 0 0 1 -0.1000 0 -0.1234
"""
THIN = 'Lattice="9 0 0 0 1e-4 0 0 0 1e-4" pbc="T T T"'


@pytest.mark.parametrize(
    ("second_frame", "message"),
    [
        (GOOD.replace("-1.5", "nan"), "energy holds NaN"),
        (GOOD.replace("-0.1000", "inf"), "forces holds NaN"),
        (GOOD.replace("H 0 0 1", "H 0 0 nan"), "position or cell vector is NaN"),
        (GOOD.replace("H 0 0 1", "H 0 0 0"), "two atoms overlap"),
        (GOOD[: GOOD.rindex("H")], "cut short, after 1 of 2 atoms"),
        (GOOD[:-12], "cut short, after 1 of 2 atoms"),
        (GOOD[:-3], "cut short inside its last number"),
        (GOOD[:20], "cut short"),
        (GOOD.replace("2\n", "1000000000000\n", 1), "claims 1,000,000,000,000 atoms"),
        (GOOD.replace("2\n", "3\n", 1) + GOOD, "atom 2 of 3 has 1 columns"),
        (GOOD.replace('pbc="F F F"', THIN), "periodic images"),
        (GOOD.replace("F F F", "T T T"), "cell has no volume"),
        (GOOD.replace("F F F", "F F"), "pbc is"),
        (GOOD.replace("-1.5", "-1,5"), "energy has 2 numbers"),
        (GOOD.replace("-0.1000", "-0,1000"), "forces is not numeric.*-0,1000"),
        (GOOD.replace("-0.1000", "*******"), "forces is not numeric"),
        (GOOD.replace("H 0 0 1", "H 0 0 1,5"), "positions are not three numbers: '0 0 1,5'"),
        (GOOD.replace("H 0 0 1", "2 0 0 1"), "species '2' is no chemical symbol"),
        (GOOD.replace("energy=", "energy=3 energy="), "sets energy twice"),
        (GOOD.replace("energy=", "weight=-1 energy="), "must not be negative"),
        (GOOD.replace(' pbc="F F F"', ' note="oops'), "never closed"),
        (GOOD.replace(":forces:R:3", ""), "7 columns, but Properties declares 4"),
        (GOOD.replace("energy=", "energy_unit=calories energy="), "data.units.energy"),
        (GOOD.replace("energy=", "x" * 17_000_000), "comment line is over"),
        (GOOD.replace("H 0 0 1", "H" + " " * 70_000 + "0 0 1"), "atom 1 is over"),
        ("# a comment\n" + GOOD, "should start with its number of atoms"),
    ],
    ids=lambda value: value[:40] if "\n" not in value else "",
)
def test_errors_name_file_and_frame(tmp_path, second_frame, message):
    (tmp_path / "bad.xyz").write_text(GOOD + second_frame)
    with pytest.raises(InputError, match=f"bad.xyz, frame 1: .*{message}"):
        load(tmp_path / "bad.xyz")


def test_an_error_deep_in_a_file_that_is_cut_into_pieces_names_the_right_frame(tmp_path):
    (tmp_path / "long.xyz").write_text(GOOD * 4321 + GOOD.replace("-1.5", "nan") + GOOD * 999 + "rubbish\n")
    with pytest.raises(InputError, match=r"long.xyz, frame 4321: energy holds NaN"):
        load(tmp_path / "long.xyz")


def test_a_truncated_archive_is_refused(tmp_path, text):
    (tmp_path / "a.xyz.gz").write_bytes(gzip.compress(text.encode())[:-100])
    with pytest.raises(InputError, match=r"a.xyz.gz, frame \d+: .*cut short"):
        load(tmp_path / "a.xyz.gz")


@pytest.mark.parametrize(
    "variant", ["ase", "crlf", "cr", "bom", "concatenated boms", "blank lines", "no final newline"]
)
def test_pieces_cut_anywhere_hold_each_frame_once(tmp_path, text, variant):
    path = tmp_path / "a.xyz"
    size = path.write_bytes(VARIANTS[variant](text).encode())
    whole = [frame.positions.tolist() for frame in extxyz.read(path)]
    assert len(whole) == len(FRAMES)
    generator = random.Random(0)
    frame_starts = [m.start() + shift for m in re.finditer(rb"\n\s*\d+\s*\n", path.read_bytes()) for shift in range(4)]
    for _ in range(40):
        cuts = sorted({0, size, *generator.sample(range(size), 5), *generator.choices(frame_starts or [0], k=4)})
        assert [frame.positions.tolist() for span in pairwise(cuts) for frame in extxyz.read(path, span)] == whole


def test_random_headers_read_back():
    generator = random.Random(1)
    for _ in range(500):
        values = {f"k{n}": "".join(generator.choices("ab1 =\"'\\[]{},", k=generator.randrange(8))) for n in range(4)}
        quoted = {key: re.sub(r'(["\\])', r"\\\1", value) for key, value in values.items()}
        line = generator.choice([" ", "\t "]).join(
            f'{k}{generator.choice(["=", " = "])}"{v}"' for k, v in quoted.items()
        )
        assert parse_header(line + "\n") == values


def test_random_damage_is_refused_or_changes_at_most_one_frame(tmp_path, text):
    generator, refused = random.Random(2), 0
    original = stored(load(tmp_path / "plain.xyz").train)
    for _ in range(150):
        place = generator.randrange(len(text))
        damaged = text[:place] + generator.choice(['"', "\n", "=", "x", " ", "", "\0", ":"]) + text[place + 1 :]
        (tmp_path / "d.xyz").write_text(damaged)
        try:
            frames = stored(load(tmp_path / "d.xyz").train)
        except InputError as error:
            assert "d.xyz, frame " in str(error)
            refused += 1
        else:
            assert sum(repr(a) != repr(b) for a, b in zip(frames, original, strict=True)) <= 1
    assert refused > 50


def test_crowded_frames_are_refused_before_their_edges_are_listed(tmp_path):
    rows = "".join(f"H {x:.3f} {y:.3f} {z:.3f} 0 0 0\n" for x, y, z in np.random.RandomState(0).rand(60_000, 3))
    (tmp_path / "a.xyz").write_text(f"60000\n{GOOD.splitlines()[1]}\n{rows}")
    with pytest.raises(InputError, match=r"frame 0: it would have about .*e\+(09|10) edges"):
        load(tmp_path / "a.xyz")


def test_a_column_of_atomic_numbers_wins_over_atom_names(tmp_path):
    text = GOOD.replace("species:S:1", "species:S:1:Z:I:1").replace("\nH ", "\nCA 6 ", 1).replace("\nH ", "\nHG 1 ")
    (tmp_path / "a.xyz").write_text(text)
    assert load(tmp_path / "a.xyz").statistics.elements == ["H", "C"]
