// The command by which `hvdtrain lammps MODEL INPUT` gives its model to an input that has no pair_style.
#pragma once

#include "command.h"

namespace hvdtrain {

// hvdtrain_supply RANKS, where RANKS is the number of processes that the launcher has started.
LAMMPS_NS::Command *create_supply_command(LAMMPS_NS::LAMMPS *lmp);

}    // namespace hvdtrain
