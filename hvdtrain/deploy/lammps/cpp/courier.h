// Carries rows of numbers between atoms and their ghosts, inside LAMMPS's own communication.
#pragma once

#include "pair.h"

#include <vector>

namespace hvdtrain {

// Only the atoms that have a slot take part, since most ghosts lie in the neighbour list's skin or are images of this
// rank's own atoms.
struct Rows {
  const std::vector<int> &slots;    // for each of LAMMPS's atoms and ghosts: the number of its row, or -1
  void *data;
  size_t row_bytes;
  size_t number_bytes;    // of a float or a double
};

// The part of a pair style that LAMMPS calls to pack and unpack.
class Courier : public LAMMPS_NS::Pair {
 public:
  static constexpr size_t MOST_ROW_BYTES = 2048;    // as in channel.py

  explicit Courier(LAMMPS_NS::LAMMPS *lmp);

  // All ranks call these together. An atom must have a slot if any ghost that was copied from it has one.
  void copy_to_ghosts(const Rows &rows);
  void add_to_owners(const Rows &rows);

  int pack_forward_comm(int count, int *atoms, double *buffer, int, int *) override;
  void unpack_forward_comm(int count, int first, double *buffer) override;
  int pack_reverse_comm(int count, int first, double *buffer) override;
  void unpack_reverse_comm(int count, int *atoms, double *buffer) override;

 private:
  const Rows *carried = nullptr;

  char *row_of(int atom) const;
  double *pack(int atom, double *buffer) const;
  size_t doubles_in_a_row() const;
};

}    // namespace hvdtrain
