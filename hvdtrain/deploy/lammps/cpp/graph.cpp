#include "graph.h"

#include "atom.h"
#include "comm.h"
#include "error.h"
#include "neigh_list.h"

#include <cmath>
#include <numeric>

using namespace LAMMPS_NS;

namespace hvdtrain {

namespace {
constexpr int GROUP_ALL = 1;
constexpr double SAME_PLACE = 1e-8;    // Å

// Tells a vector of the lattice from its opposite. A component that should be zero may have a rounding error.
bool points_backwards(double x, double y, double z)
{
  if (std::abs(z) > SAME_PLACE) return z < 0;
  if (std::abs(y) > SAME_PLACE) return y < 0;
  return x < 0;
}
}    // namespace

void Graph::build(const NeighList &list, double cutoff, Courier &courier)
{
  number_own_atoms(list, courier);
  find_pairs(list, cutoff);
  types.clear();
  for (int index : atoms) types.push_back(atom->type[index]);
  if (comm->nprocs > 1) plan_exchanges(courier);
}

void Graph::number_own_atoms(const NeighList &list, Courier &courier)
{
  const int count = atom->nlocal + atom->nghost;
  every_atom.resize(count);
  std::iota(every_atom.begin(), every_atom.end(), 0);
  origins.assign(count, {comm->me, -1});
  atoms.clear();
  for (int n = 0; n < list.inum; n++) {
    const int index = list.ilist[n];
    // To try a deletion, `fix gcmc` takes an atom out of the group `all`. Its reference energy must go too.
    if (!(atom->mask[index] & GROUP_ALL)) continue;
    origins[index].node = atoms.size();
    atoms.push_back(index);
  }
  owned = atoms.size();
  courier.copy_to_ghosts({every_atom, origins.data(), sizeof(Origin), sizeof(int)});
}

void Graph::find_pairs(const NeighList &list, double cutoff)
{
  ghost_nodes.assign(origins.size(), -1);
  firsts.clear();
  seconds.clear();
  vectors.clear();
  const int me = comm->me;
  const auto *positions = reinterpret_cast<const double(*)[3]>(origins.empty() ? nullptr : atom->x[0]);
  std::vector<int> near;
  for (int first = 0; first < owned; first++) {
    const int index = atoms[first];
    const double *centre = positions[index];

    // Without branches, which the processor could not foresee.
    near.resize(list.numneigh[index]);
    int near_count = 0;
    for (int n = 0; n < list.numneigh[index]; n++) {
      const int other = list.firstneigh[index][n] & NEIGHMASK;
      const Origin origin = origins[other];
      const double *place = positions[other];
      const double x = place[0] - centre[0], y = place[1] - centre[1], z = place[2] - centre[2];
      const bool is_far = x * x + y * y + z * z >= cutoff * cutoff;    // a NaN is kept, and shows in the forces
      const bool is_listed_already = (origin.rank == me) & (origin.node < first);
      near[near_count] = other;
      near_count += !is_far & !is_listed_already & (origin.node >= 0);
    }

    for (int n = 0; n < near_count; n++) {
      const int other = near[n];
      const double *place = positions[other];
      const double x = place[0] - centre[0], y = place[1] - centre[1], z = place[2] - centre[2];
      const int second = origins[other].rank == me ? origins[other].node : node_of_ghost(other);
      // An atom meets its own images in opposite directions, and each two of those are one pair.
      if (second == first && points_backwards(x, y, z)) continue;
      if (x * x + y * y + z * z < SAME_PLACE * SAME_PLACE)
        error->one(FLERR, "hvdtrain: atoms {} and {} are in the same place. Remove one, or check the cell.",
                   atom->tag[index], atom->tag[other]);
      firsts.push_back(first);
      seconds.push_back(second);
      for (double component : {x, y, z}) vectors.push_back(component);
    }
  }
}

int Graph::node_of_ghost(int ghost)
{
  if (ghost_nodes[ghost] < 0) {
    ghost_nodes[ghost] = atoms.size();
    atoms.push_back(ghost);
  }
  return ghost_nodes[ghost];
}

// A ghost's row comes from its owner by way of other ghosts, so all along that way ask for it.
void Graph::plan_exchanges(Courier &courier)
{
  std::vector<float> requests(origins.size());
  for (size_t node = owned; node < atoms.size(); node++) requests[atoms[node]] = 1;
  courier.add_to_owners({every_atom, requests.data(), sizeof(float), sizeof(float)});

  slots.assign(origins.size(), -1);
  slot_count = 0;
  lent.clear();
  for (size_t node = 0; node < atoms.size(); node++) {
    if (requests[atoms[node]] == 0) continue;
    slots[atoms[node]] = slot_count++;
    if (node < size_t(owned)) lent.push_back(node);
  }
  for (size_t ghost = atom->nlocal; ghost < slots.size(); ghost++)
    if (requests[ghost] > 0 && slots[ghost] < 0) slots[ghost] = slot_count++;
}

}    // namespace hvdtrain
