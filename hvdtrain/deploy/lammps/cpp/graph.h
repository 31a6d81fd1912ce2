// One rank's atoms and pairs as the model takes them, from LAMMPS's neighbour list.
#pragma once

#include "courier.h"

#include <cstdint>
#include <vector>

namespace hvdtrain {

// Its nodes are this rank's atoms, and then the ghosts of other ranks' atoms within the cutoff. A periodic image of
// one of its own atoms is that atom's node, so a rank that is alone has no ghosts.
class Graph : protected LAMMPS_NS::Pointers {
 public:
  explicit Graph(LAMMPS_NS::LAMMPS *lmp) : Pointers(lmp) {}

  // All ranks call this together.
  void build(const LAMMPS_NS::NeighList &list, double cutoff, Courier &courier);

  int owned = 0;
  std::vector<int> atoms;    // LAMMPS's index of each node
  std::vector<int64_t> types;
  std::vector<int64_t> firsts, seconds;    // the nodes of each pair, which is listed once
  std::vector<double> vectors;             // from the first to the second

  // The rows that travel are those of the lent nodes, then of the ghosts' nodes, then of ghosts that pass one on.
  std::vector<int64_t> lent;
  std::vector<int> slots;
  int slot_count = 0;

 private:
  struct Origin {
    int rank, node;    // the node is -1 for an atom that the model does not see
  };
  std::vector<Origin> origins;     // these three have an entry for each atom and ghost
  std::vector<int> ghost_nodes;
  std::vector<int> every_atom;

  void number_own_atoms(const LAMMPS_NS::NeighList &list, Courier &courier);
  void find_pairs(const LAMMPS_NS::NeighList &list, double cutoff);
  int node_of_ghost(int ghost);
  void plan_exchanges(Courier &courier);
};

}    // namespace hvdtrain
