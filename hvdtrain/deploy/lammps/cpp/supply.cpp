// Every command that makes a box or takes steps is one of LAMMPS's command styles. Each of those is wrapped, so that
// a new box gets the pair style and no step is taken without it, however the input is arranged.
#include "supply.h"

#include "pair_hvdtrain.h"

#include "domain.h"
#include "error.h"
#include "force.h"
#include "input.h"
#include "library.h"
#include "memory.h"

#include <algorithm>
#include <cstring>

using namespace LAMMPS_NS;

namespace hvdtrain {

namespace {

constexpr char OVERLAY[] = "To add such forces on purpose, give `pair_style hybrid/overlay` and its styles, or "
                           "`zero 2.0` as one.";
char STYLE[] = "hvdtrain", ANY_TYPE[] = "*";

Input::CommandCreatorMap plain_commands;
Force::PairCreator create_plain_overlay;

struct InputWithCapacity : Input {
  using Input::maxarg;
};

// Adds the model to the styles of `pair_style hybrid/overlay`, which LAMMPS is about to read from that command.
Pair *create_overlay(LAMMPS *lmp)
{
  Input &input = *lmp->input;
  const bool is_named = std::any_of(input.arg, input.arg + input.narg, [](char *word) { return !strcmp(word, STYLE); });
  if (!strcmp(input.command, "pair_style") && !is_named) {
    const int capacity = ++(input.*&InputWithCapacity::maxarg);
    input.arg = static_cast<char **>(lmp->memory->srealloc(input.arg, capacity * sizeof(char *), "input:arg"));
    input.arg[input.narg++] = STYLE;
  }
  return create_plain_overlay(lmp);
}

// `clear` makes a new table of pair styles.
void watch_for_overlays(LAMMPS *lmp)
{
  Force::PairCreator &creator = lmp->force->pair_map->at("hybrid/overlay");
  if (creator == create_overlay) return;
  create_plain_overlay = creator;
  creator = create_overlay;
}

class SuppliedCommand : public Command {
 public:
  explicit SuppliedCommand(LAMMPS *lmp) : Command(lmp), plain(plain_commands.at(input->command)(lmp)) {}

  void command(int count, char **words) override
  {
    watch_for_overlays(lmp);
    if (domain->box_exist) require_model();
    plain->command(count, words);
    if (domain->box_exist && !force->pair && !has_lost_a_style()) supply_model();
  }

 private:
  std::unique_ptr<Command> plain;

  // A restart file keeps only the name of some styles, such as an overlay.
  bool has_lost_a_style() const { return force->pair_restart && strcmp(force->pair_restart, STYLE) != 0; }

  // Coefficients without a model stand for that of the command line.
  void supply_model()
  {
    if (!force->pair) force->create_pair(STYLE, 0);
    char *words[] = {ANY_TYPE, ANY_TYPE, STYLE};
    force->pair->coeff(strcmp(force->pair_style, STYLE) ? 3 : 2, words);
  }

  void require_model()
  {
    if (has_lost_a_style())
      error->all(FLERR, "hvdtrain: the restart file was written with `pair_style {}`, which it does not keep. Give "
                        "that command again, or `pair_style none` for the model alone.",
                 force->pair_restart);
    if (!strcmp(force->pair_style, "zero")) force->create_pair("none", 0);
    if (!force->pair) supply_model();
    auto *pair = static_cast<PairHvdtrain *>(force->pair_match(STYLE, 1, 1));
    if (!pair && utils::strmatch(force->pair_style, "^hybrid/overlay"))
      error->all(FLERR, "hvdtrain: this overlay leaves out the model. Add `hvdtrain` to its pair_style command.");
    if (!pair)
      error->all(FLERR, "hvdtrain: the pair style {}, of the input or of a restart file, would replace the model. "
                        "Remove it and its coefficients, or follow it with `pair_style none`. {}",
                 force->pair_style, OVERLAY);
    if (!pair->allocated) supply_model();
    if (pair == force->pair && pair->has_supplied_model()) refuse_other_forces();
  }

  void refuse_other_forces()
  {
    const std::pair<const char *, std::string> terms[] = {
        {"bond", force->bond_style},         {"angle", force->angle_style},   {"dihedral", force->dihedral_style},
        {"improper", force->improper_style}, {"kspace", force->kspace_style}};
    for (const auto &[term, style] : terms)
      if (style != "none" && style != "zero")
        error->all(FLERR, "hvdtrain: `{}_style {}`, of the input or of a restart file, would add its forces to the "
                          "model's. Switch it off with `{}_style none`. {}",
                   term, style, term, OVERLAY);
  }
};

class SupplyCommand : public Command {
 public:
  using Command::Command;

  void command(int count, char **words) override
  {
    if (count != 1 || !plain_commands.empty()) error->all(FLERR, "hvdtrain_supply is only for `hvdtrain lammps`.");
    const int seen = lammps_extract_setting(lmp, "universe_size");
    if (words[0] != std::to_string(seen))
      error->all(FLERR, "hvdtrain: the launcher started {} ranks, but LAMMPS sees {}, so each would run the whole "
                        "input. Use a LAMMPS that was built with MPI, and that MPI's `mpirun`, or `srun` with the "
                        "right --mpi.",
                 words[0], seen);
    plain_commands = *input->command_map;
    for (auto &[name, creator] : *input->command_map) {
      // The others are called under another name than their own.
      const bool is_typed = islower(name[0]) && !utils::strmatch(name, "/kk");
      if (is_typed) creator = [](LAMMPS *lmp) -> Command * { return new SuppliedCommand(lmp); };
    }
    watch_for_overlays(lmp);
  }
};

}    // namespace

Command *create_supply_command(LAMMPS *lmp)
{
  return new SupplyCommand(lmp);
}

}    // namespace hvdtrain
