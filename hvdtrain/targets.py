"""The quantities that a model is trained on, and those that it is told about a frame.

The config's keys, the readers, the store, batches, the loss, metrics, predictions and the report all follow
`TARGETS`, so a new label is one more entry there.
"""

from dataclasses import dataclass
from itertools import product

DEFAULT_HEAD = "default"  # of frames that name none


@dataclass(frozen=True)
class Target:
    """A quantity that a model predicts and that files may give as a label."""

    name: str
    """Its name in the config, in metrics, and among a model's predictions."""
    meaning: str
    """Completes "Name of the ..." in the config reference."""
    unit: str
    """The unit of its errors, which are shown in thousandths of this."""
    per_atom: bool
    components: int = 1
    """How many numbers it has for each atom, or for the frame."""
    energy_power: int = 0
    length_power: int = 0
    """A file's values are multiplied by its energy unit and its length unit, to these powers."""
    aliases: tuple[str, ...] = ()
    """Names in files beside `name`, in lower case."""
    extensive: bool = False
    """Whether a frame's value grows with its size. It is then compared per atom."""
    needs_cell: bool = False
    from_energy: bool = False
    """Whether it follows from the atoms' energies. Any other target is an output of the network."""
    loss_weight: float = 0.0
    """The default in `loss`."""

    @property
    def keys(self) -> tuple[str, ...]:
        """The names under which files may hold this label, in lower case."""
        return with_prefixes(self.name, *self.aliases)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one atom's or one frame's value."""
        return () if self.components == 1 else (self.components,)


def with_prefixes(*names: str) -> tuple[str, ...]:
    """Return the names as they are, and with each prefix that MACE's and GAP's users put before a label's name."""
    return tuple(prefix + name for prefix, name in product(("", "ref_", "dft_"), names))


ENERGY = Target(
    "energy",
    "total energy",
    "eV/atom",
    per_atom=False,
    energy_power=1,
    extensive=True,
    from_energy=True,
    loss_weight=1.0,
)
FORCES = Target(
    "forces",
    "forces",
    "eV/Å",
    per_atom=True,
    components=3,
    energy_power=1,
    length_power=-1,
    aliases=("force",),
    from_energy=True,
    loss_weight=1.0,
)
# As xx yy zz yz xz xy, and positive in tension.
STRESS = Target(
    "stress",
    "stress",
    "eV/Å³",
    per_atom=False,
    components=6,
    energy_power=1,
    length_power=-3,
    needs_cell=True,
    from_energy=True,
)

TARGETS = [ENERGY, FORCES, STRESS]


@dataclass(frozen=True)
class FrameInput:
    """A whole number that a model is told about each frame, beside its atoms."""

    name: str
    default: int
    """The value of a frame that has none, and of padding."""


HEAD = FrameInput("head", default=0)  # the frame's place in the model's list of heads
CHARGE = FrameInput("charge", default=0)  # the total, in elementary charges
SPIN = FrameInput("spin", default=0)  # the multiplicity 2S + 1, or 0 for a model whose training frames stated none

INPUTS = [HEAD, CHARGE, SPIN]  # all that a graph may carry


def is_per_atom_key(key: str) -> bool:
    """Whether a key in a file names a label that has a value for each atom."""
    return any(target.per_atom and key.lower() in target.keys for target in TARGETS)
