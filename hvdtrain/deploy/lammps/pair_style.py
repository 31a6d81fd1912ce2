"""The worker's side of the pair style: from LAMMPS's pairs to its forces, through the models' own code."""

import logging
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from ase import units
from ase.data import atomic_numbers, chemical_symbols

from hvdtrain.config.schema import KeysConfig
from hvdtrain.deploy.lammps.channel import Channel, LammpsExchange
from hvdtrain.deploy.lammps.words import LEFT_OUT, Settings, elements_of_types, read_settings
from hvdtrain.deploy.predictor import CORE_WARNING, Predictor, as_arrays, read_model
from hvdtrain.distributed.threads import thread_share, use_threads
from hvdtrain.evaluation import committee
from hvdtrain.geometry.graph import Ghosts, Graph, Pairs
from hvdtrain.models import splitting
from hvdtrain.models.fingerprint import fingerprint
from hvdtrain.runtime.agreement import require_equal, together
from hvdtrain.runtime.allocator import keep_freed_memory
from hvdtrain.runtime.cores import usable_cores
from hvdtrain.runtime.errors import FrameError, InputError

log = logging.getLogger(__name__)

T = TypeVar("T")
Results = dict[str, np.ndarray]

_ENERGY_UNITS = {"metal": 1.0, "real": units.kcal / units.mol}  # in eV; both have lengths in Å
_LAMMPS_ORDER = [0, 1, 2, 5, 4, 3]  # xx yy zz xy xz yz
_LARGEST_EXCHANGED_ENERGY = 15.0  # eV; exp(E/kT) is finite down to 250 K
_USUAL_KEYS = KeysConfig()
_NOTHING = np.zeros(0)


class ToLammps(logging.Handler):
    """A log handler that writes to LAMMPS's screen and log file."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send("warning" if record.levelno >= logging.WARNING else "note", record.getMessage())


@dataclass(frozen=True)
class _Step:
    """One rank's atoms and pairs, and what LAMMPS wants to know of them. Ghosts follow its own atoms."""

    number: int
    owned: int
    wants_energy: bool
    wants_virial: bool
    wants_atom_virials: bool
    pbc: np.ndarray
    types: np.ndarray
    lent: np.ndarray
    pairs: Pairs

    @classmethod
    def received(cls, channel: Channel) -> "_Step":
        number, owned, energy, virial, atom_virials, *pbc = channel.receive(np.int64).tolist()
        types, lent, firsts, seconds = (channel.receive(np.int64) for _ in range(4))
        pairs = Pairs(np.stack([firsts, seconds]).T, channel.receive(np.float64).reshape(-1, 3))
        return cls(number, owned, energy > 0, virial > 0, atom_virials > 0, np.array(pbc, bool), types, lent, pairs)


class PairStyle:
    """Answers the plugin's three commands. Each method reads its blocks, and returns those of the answer."""

    _settings: Settings
    _models: list[Predictor]

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._types = 0
        self._numbers = np.zeros(0, dtype=int)  # the atomic number of each type, from type 0
        self._unit = 1.0
        self._core_has_acted = False
        keep_freed_memory(of_any_size=True)

    def load(self) -> list[np.ndarray]:
        """Load the models of `pair_coeff`. Return the cutoff, whether there is a spread, and which types take part."""
        channel = self._channel
        channel.rank, channel.size, first_rank, all_ranks, self._types = channel.receive(np.int64).tolist()
        style_words, model_words = channel.receive_words(), channel.receive_words()
        logging.getLogger("hvdtrain").setLevel(logging.INFO if channel.rank == 0 else logging.ERROR)
        place_on_node = first_rank + self._share_the_node(partitions=all_ranks // channel.size)

        facts = self._together(lambda: self._load(read_settings(style_words, model_words, self._types), place_on_node))
        self._together(lambda: require_equal(facts))
        elements = self._settings.elements or [""] * self._types
        cutoff = max(model.potential.cutoff for model in self._models)
        takes_part = np.array([element != LEFT_OUT for element in elements], np.int64)
        return [np.array([cutoff, len(self._models) > 1], np.float64), takes_part]

    def _share_the_node(self, partitions: int) -> int:
        """Take this rank's share of the cores, and return its place among its partition's ranks on this node."""
        host, cores = socket.gethostname(), usable_cores()
        everyone = self._channel.gather([host, cores])
        cores_by_rank = {rank: its_cores for rank, (its_host, its_cores) in enumerate(everyone) if its_host == host}
        # Other partitions cannot be asked where they are, so they are taken to be here.
        use_threads(thread_share(cores, list(cores_by_rank.values()) * partitions))
        return list(cores_by_rank).index(self._channel.rank)

    def _load(self, settings: Settings, place_on_node: int) -> dict[str, Any]:
        """Load the models, and return what must be the same on all ranks."""
        device = settings.device
        if device in ("auto", "cuda") and torch.cuda.device_count():
            device = f"cuda:{place_on_node % torch.cuda.device_count()}"
        self._settings = settings
        self._models = []
        self._numbers = np.zeros(0, dtype=int)
        facts: dict[str, Any] = {"the pair style": asdict(replace(settings, models=[], device=""))}
        for number, path in enumerate(settings.models, start=1):
            saved, head = read_model(path, settings.trust_code, settings.dtype, settings.head)
            model = Predictor(saved, head, device, settings.kernels)
            if not settings.reference_energies:
                model.potential.reference_energies.zero_()
            if self._channel.size > 1:
                splitting.require_splittable(model.potential, "LAMMPS on several ranks", "Start it without a launcher.")
            self._models.append(model)
            log.info("%s runs in %s on %s, with %s.", path, saved.recipe.dtype, model.device, model.kernels)
            facts[f"model {number}"] = [fingerprint(saved), head, saved.recipe.dtype]
            # Fused kernels and plain torch make different exchanges, and would wait for each other.
            facts[f"the use of fused kernels by model {number}"] = model.potential.abilities.is_fused
        return facts

    def prepare(self) -> list[np.ndarray]:
        """Learn the units and the masses before a run."""
        (exchanges_atoms,) = self._channel.receive(np.int64)
        style, masses = self._channel.receive_text(), self._channel.receive(np.float64).tolist()
        self._together(lambda: self._prepare(style, masses))
        if exchanges_atoms:
            self._together(self._require_small_references)
        return []

    def _prepare(self, style: str, masses: list[float]) -> None:
        if style not in _ENERGY_UNITS:
            raise InputError(f"The input has `units {style}`, which is not converted. Use metal or real.")
        self._unit = _ENERGY_UNITS[style]
        known = [name for name in self._models[0].elements if all(name in model.elements for model in self._models)]
        elements = elements_of_types(self._settings, masses, self._types, known)
        numbers = np.array([atomic_numbers.get(element, 0) for element in (LEFT_OUT, *elements)])
        if not np.array_equal(numbers, self._numbers):
            log.info("types are %s.", ", ".join(f"{number} {name}" for number, name in enumerate(elements, start=1)))
        self._numbers = numbers

    def _require_small_references(self) -> None:
        """LAMMPS takes exp(-E/kT) of an atom's whole energy. If that overflows, it silently accepts no move."""
        numbers = np.unique(self._numbers[self._numbers > 0])
        energies = np.mean([model.reference_energies(numbers) for model in self._models], axis=0)
        if np.abs(energies).max() > _LARGEST_EXCHANGED_ENERGY:
            listing = [f"{chemical_symbols[z]} {energy:.4f}" for z, energy in zip(numbers, energies, strict=True)]
            raise InputError(
                f"fix gcmc and fix widom overflow on this model's reference energies ({', '.join(listing)} eV). Leave "
                "those out with `pair_style hvdtrain reference_energies no`, or --no-reference-energies, and give the "
                "chemical potential without them too."
            )

    def _together(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result of `work`. If any refuses its input, all raise that error."""
        try:
            return together(self._channel, work)
        except InputError as error:
            error.known_to_all_ranks = True
            raise

    def step(self) -> list[np.ndarray]:
        """Return the forces, the atoms' virials and energies, this rank's virial, and a committee's spreads."""
        step = _Step.received(self._channel)
        try:
            members = [self._results(model, step) for model in self._models]
        except FrameError as error:
            raise InputError(f"Step {step.number}: {error}") from None
        self._warn_of_core(members)
        results = committee.combine(members) if len(members) > 1 else members[0]
        blocks = [
            results["forces"],
            -results["virials"][:, _LAMMPS_ORDER] if step.wants_atom_virials else _NOTHING,
            results["energies"],
            -results["stress"][0, _LAMMPS_ORDER] if step.wants_virial else _NOTHING,
        ]
        if len(members) > 1:
            spreads = results["forces_std"]
            largest = float(spreads.max(initial=0))
            if step.wants_energy:  # only then may `compute pair` read it
                largest = max(self._channel.gather(largest))
            blocks += [spreads, np.array([largest])]
        return [block / self._unit for block in blocks]

    def _results(self, model: Predictor, step: _Step) -> Results:
        """Return one model's results for this rank's own atoms, in float64. The stress is that of a unit volume."""
        graph = self._graph(model, step)
        prediction = model.predict(graph, float(step.wants_virial), step.wants_atom_virials)
        if graph.ghosts:
            prediction = splitting.of_own_atoms(prediction, graph)
        results = as_arrays(prediction, step.owned)
        if not np.isfinite(results["forces"].sum() + results["energies"].sum()):
            raise FrameError("the model gives NaN or infinity. Check the structure, or try a shorter time step.")
        return results

    def _graph(self, model: Predictor, step: _Step) -> Graph:
        numbers = self._numbers[step.types]
        species = model.species_of(numbers)
        pairs = step.pairs
        if len(self._models) > 1:  # their cutoffs may differ
            is_near = np.einsum("ij,ij->i", pairs.vectors, pairs.vectors) < model.potential.cutoff**2
            pairs = Pairs(pairs.atoms[is_near], pairs.vectors[is_near])
        all_numbers = numbers[: step.owned]
        if model.takes_states and self._channel.size > 1:  # the usual spin and the state's energy depend on all atoms
            counts = np.sum(self._channel.gather(np.bincount(all_numbers, minlength=len(atomic_numbers)).tolist()), 0)
            all_numbers = np.repeat(np.arange(len(counts)), counts)
        ghosts = None
        if self._channel.size > 1:
            exchange = LammpsExchange(step.owned, torch.from_numpy(step.lent), len(numbers) - step.owned, self._channel)
            ghosts = Ghosts(exchange, torch.from_numpy(species[step.owned :]), len(all_numbers))
        inputs = model.frame_inputs(self._settings.state, all_numbers, step.pbc, _USUAL_KEYS)
        return Graph.join([species[: step.owned]], [pairs], model.dtype, inputs, ghosts)

    def _warn_of_core(self, members: list[Results]) -> None:
        if not self._core_has_acted and committee.core_depths(members).any():
            self._core_has_acted = True
            self._channel.send("warning", CORE_WARNING)  # on whichever rank it happens
