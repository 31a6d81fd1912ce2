// In a buffer, each atom has a 0, or a 1 and then its row.
#include "courier.h"

#include "comm.h"

#include <cstring>

namespace hvdtrain {

namespace {
template <class Number> void add(char *sums, const double *buffer, size_t bytes)
{
  for (size_t place = 0; place < bytes; place += sizeof(Number)) {
    Number number;
    memcpy(&number, reinterpret_cast<const char *>(buffer) + place, sizeof number);
    *reinterpret_cast<Number *>(sums + place) += number;
  }
}
}    // namespace

Courier::Courier(LAMMPS_NS::LAMMPS *lmp) : Pair(lmp)
{
  // A hybrid style reads these before the model is known. One rank alone exchanges no features.
  const size_t row_bytes = comm->nprocs > 1 ? MOST_ROW_BYTES : sizeof(double);
  comm_forward = comm_reverse = comm_reverse_off = 1 + row_bytes / sizeof(double);
}

void Courier::copy_to_ghosts(const Rows &rows)
{
  carried = &rows;
  comm->forward_comm(this);
}

void Courier::add_to_owners(const Rows &rows)
{
  carried = &rows;
  comm->reverse_comm(this);
}

int Courier::pack_forward_comm(int count, int *atoms, double *buffer, int, int *)
{
  double *end = buffer;
  for (int n = 0; n < count; n++) end = pack(atoms[n], end);
  return end - buffer;
}

int Courier::pack_reverse_comm(int count, int first, double *buffer)
{
  double *end = buffer;
  for (int n = 0; n < count; n++) end = pack(first + n, end);
  return end - buffer;
}

void Courier::unpack_forward_comm(int count, int first, double *buffer)
{
  for (int n = 0; n < count; n++) {
    const bool has_row = *buffer++;
    if (!has_row) continue;
    if (char *row = row_of(first + n)) memcpy(row, buffer, carried->row_bytes);
    buffer += doubles_in_a_row();
  }
}

void Courier::unpack_reverse_comm(int count, int *atoms, double *buffer)
{
  const auto add_row = carried->number_bytes == sizeof(float) ? add<float> : add<double>;
  for (int n = 0; n < count; n++) {
    const bool has_row = *buffer++;
    if (!has_row) continue;
    add_row(row_of(atoms[n]), buffer, carried->row_bytes);
    buffer += doubles_in_a_row();
  }
}

char *Courier::row_of(int atom) const
{
  const int slot = carried->slots[atom];
  return slot < 0 ? nullptr : static_cast<char *>(carried->data) + slot * carried->row_bytes;
}

double *Courier::pack(int atom, double *buffer) const
{
  const char *row = row_of(atom);
  *buffer++ = row != nullptr;
  if (!row) return buffer;
  memcpy(buffer, row, carried->row_bytes);
  return buffer + doubles_in_a_row();
}

size_t Courier::doubles_in_a_row() const
{
  return (carried->row_bytes + sizeof(double) - 1) / sizeof(double);
}

}    // namespace hvdtrain
