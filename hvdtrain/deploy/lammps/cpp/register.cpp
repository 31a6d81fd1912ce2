// Tells LAMMPS of the plugin's styles.
#include "pair_hvdtrain.h"
#include "supply.h"

#include "input.h"

namespace {

// LAMMPS's lammpsplugin_t, whose header its installations lack.
struct Style {
  const char *version, *kind, *name, *info, *author;
  void *(*create)(LAMMPS_NS::LAMMPS *);
  void *handle;
};

template <class T> void *create(LAMMPS_NS::LAMMPS *lmp)
{
  return new T(lmp);
}

}    // namespace

extern "C" const int hvdtrain_id_bytes = sizeof(LAMMPS_NS::tagint);

extern "C" void hvdtrain_register(LAMMPS_NS::LAMMPS *lmp, void *handle, void (*register_style)(Style *, void *))
{
  Style pair = {lmp->version, "pair", "hvdtrain", "pair style", "hvdtrain", create<hvdtrain::PairHvdtrain>, handle};
  register_style(&pair, lmp);
  (*lmp->input->command_map)["hvdtrain_supply"] = hvdtrain::create_supply_command;
}
