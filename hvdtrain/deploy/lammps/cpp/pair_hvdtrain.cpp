#include "pair_hvdtrain.h"

#include "atom.h"
#include "comm.h"
#include "domain.h"
#include "error.h"
#include "force.h"
#include "library.h"
#include "memory.h"
#include "modify.h"
#include "neighbor.h"
#include "update.h"

#include <cstring>

using namespace LAMMPS_NS;

namespace hvdtrain {

namespace {
std::string joined(int count, char **words)
{
  std::string text;
  for (int n = 0; n < count; n++) text.append(words[n]).push_back('\0');
  return text;
}
}    // namespace

PairHvdtrain::PairHvdtrain(LAMMPS *lmp) : Courier(lmp), graph(lmp)
{
  manybody_flag = one_coeff = no_virial_fdotr_compute = 1;
  // By these, LAMMPS refuses sums over pairs, and its Monte Carlo moves take the full energy.
  single_enable = reinitflag = restartinfo = 0;
  centroidstressflag = CENTROID_NOTAVAIL;
  pvector = &largest_spread;
}

PairHvdtrain::~PairHvdtrain()
{
  if (worker && worker_is_idle) Worker::release(std::move(worker));
  if (allocated) {
    memory->destroy(setflag);
    memory->destroy(cutsq);
  }
}

void PairHvdtrain::settings(int count, char **words)
{
  style_words = joined(count, words);
  if (allocated) load();    // LAMMPS keeps the coefficients if the same style is given again
}

void PairHvdtrain::coeff(int count, char **words)
{
  model_words = joined(count - 2, words + 2);    // LAMMPS has checked that they begin with * *
  if (!allocated) {
    memory->create(setflag, atom->ntypes + 1, atom->ntypes + 1, "pair:setflag");
    memory->create(cutsq, atom->ntypes + 1, atom->ntypes + 1, "pair:cutsq");
    allocated = 1;
  }
  load();
}

void PairHvdtrain::load()
{
  const int64_t first_rank = lammps_extract_setting(lmp, "universe_rank") - comm->me;
  const int64_t all_ranks = lammps_extract_setting(lmp, "universe_size");
  std::vector<int64_t> has_element;
  ask_worker(
      "load",
      [&] {
        worker->send(std::vector<int64_t>{comm->me, comm->nprocs, first_rank, all_ranks, atom->ntypes});
        worker->send(style_words);
        worker->send(model_words);
      },
      [&] {
        worker->receive(block);
        worker->receive(has_element);
      });
  cutoff = block[0];
  nextra = block[1];
  for (int i = 1; i <= atom->ntypes; i++)
    for (int j = 1; j <= atom->ntypes; j++) setflag[i][j] = has_element[i - 1] && has_element[j - 1];
}

void PairHvdtrain::init_style()
{
  if (!modify->get_compute_by_style("^heat/flux").empty())
    error->all(FLERR, "hvdtrain: compute heat/flux is wrong for a many-body model, whose atoms' virials do not add "
                      "up to a heat flux. Remove it. Direct methods, such as fix ehex, are right.");
  const auto has_fix = [&](const char *style) { return !modify->get_fix_by_style(style).empty(); };
  const bool exchanges_atoms = has_fix("^gcmc") || has_fix("^widom");
  ask_worker(
      "prepare",
      [&] {
        worker->send(std::vector<int64_t>{exchanges_atoms});
        worker->send(std::string(update->unit_style));
        worker->send_bytes(atom->mass ? atom->mass + 1 : nullptr, atom->mass ? atom->ntypes * sizeof(double) : 0);
      },
      [] {});
  keep_bonded_neighbours();
  neighbor->add_request(this, NeighConst::REQ_FULL);
}

// LAMMPS leaves bonded atoms out of all lists if their weights are exactly zero. The model must see them.
void PairHvdtrain::keep_bonded_neighbours()
{
  if (atom->molecular == Atom::ATOMIC) return;
  for (int bonds = 1; bonds <= 3; bonds++)
    if (force->special_lj[bonds] == 0 && force->special_coul[bonds] == 0) force->special_coul[bonds] = 1e-100;
}

double PairHvdtrain::init_one(int, int)
{
  return cutoff;
}

void PairHvdtrain::add_tally_callback(Compute *)
{
  error->all(FLERR, "hvdtrain: a tally compute sums over pairs, which a many-body model does not have. Remove it, or "
                    "use compute pe/atom or stress/atom.");
}

void *PairHvdtrain::extract_peratom(const char *name, int &columns)
{
  columns = 0;
  if (strcmp(name, "spread") != 0) return nullptr;
  if (!nextra) error->all(FLERR, "hvdtrain: one model has no spread. Give pair_coeff several model files.");
  return spreads.data();
}

void PairHvdtrain::compute(int eflag, int vflag)
{
  ev_init(eflag, vflag);
  graph.build(*list, cutoff, *this);
  ask_worker("step", [&] { send_graph(); }, [&] { add_results(); });
}

void PairHvdtrain::send_graph()
{
  const int *periodic = domain->periodicity;
  worker->send(std::vector<int64_t>{update->ntimestep, graph.owned, eflag_global, vflag_global, vflag_atom,
                                    periodic[0], periodic[1], periodic[2]});
  worker->send(graph.types);
  worker->send(graph.lent);
  worker->send(graph.firsts);
  worker->send(graph.seconds);
  worker->send(graph.vectors);
}

// Each result has rows for this rank's own atoms, or is empty if it was not asked for.
void PairHvdtrain::add_results()
{
  const auto add_rows = [&](double **sums, size_t width) {
    worker->receive(block);
    for (size_t node = 0; node < block.size() / width; node++)
      for (size_t k = 0; k < width; k++) sums[graph.atoms[node]][k] += block[node * width + k];
  };
  add_rows(atom->f, 3);
  add_rows(vatom, 6);

  worker->receive(block);
  for (size_t node = 0; node < block.size(); node++) {
    if (eflag_global) eng_vdwl += block[node];
    if (eflag_atom) eatom[graph.atoms[node]] += block[node];
  }
  worker->receive(block);
  for (size_t k = 0; k < block.size(); k++) virial[k] += block[k];

  if (!nextra) return;
  worker->receive(block);
  spreads.assign(atom->nlocal + 1, 0);
  for (size_t node = 0; node < block.size(); node++) spreads[graph.atoms[node]] = block[node];
  worker->receive(block);
  largest_spread = comm->me == 0 ? block[0] : 0;    // `compute pair` sums over the ranks
}

template <class Send, class Receive>
void PairHvdtrain::ask_worker(const std::string &command, Send send, Receive receive)
{
  try {
    if (!worker) worker = Worker::hire();
    worker_is_idle = false;
    worker->send(command);
    send();
    serve_worker();
    receive();
    worker_is_idle = true;
  } catch (const WorkerLost &loss) {
    error->one(FLERR, "hvdtrain: {}", loss.what());
  }
}

// Does what the worker asks for, until it has its results.
void PairHvdtrain::serve_worker()
{
  for (std::string request; (request = worker->receive_text()) != "done";) {
    if (request == "gather") gather_for_worker();
    if (request == "lend") exchange_for_worker(true);
    if (request == "return") exchange_for_worker(false);
    if (request == "note") utils::logmesg(lmp, "hvdtrain: {}\n", worker->receive_text());
    if (request == "warning") error->warning(FLERR, "hvdtrain: {}", worker->receive_text());
    if (request == "error on all ranks") error->all(FLERR, "hvdtrain: {}", worker->receive_text());
    if (request == "error") error->one(FLERR, "hvdtrain: {}", worker->receive_text());
  }
}

void PairHvdtrain::gather_for_worker()
{
  std::string own = worker->receive_text(), all;
  const auto append = [](int bytes, char *text, void *all) { static_cast<std::string *>(all)->append(text, bytes); };
  comm->ring(own.size(), 1, own.data(), 1, append, nullptr, &all);
  worker->send(all);
}

void PairHvdtrain::exchange_for_worker(bool to_ghosts)
{
  std::vector<int64_t> sizes;
  worker->receive(sizes);
  const size_t row_bytes = sizes[0], number_bytes = sizes[1];
  const size_t lent_bytes = graph.lent.size() * row_bytes;
  const size_t ghost_bytes = (graph.atoms.size() - graph.owned) * row_bytes;

  exchanged.assign(graph.slot_count * row_bytes, 0);
  const Rows rows = {graph.slots, exchanged.data(), row_bytes, number_bytes};
  char *of_lent = exchanged.data(), *of_ghosts = of_lent + lent_bytes;
  if (to_ghosts) {
    worker->receive_into(of_lent);
    copy_to_ghosts(rows);
    worker->send_bytes(of_ghosts, ghost_bytes);
  } else {
    worker->receive_into(of_ghosts);
    add_to_owners(rows);
    worker->send_bytes(of_lent, lent_bytes);
  }
}

}    // namespace hvdtrain
