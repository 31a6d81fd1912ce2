// pair_style hvdtrain. It knows nothing of models: it hands a graph to its worker, and adds what comes back.
#pragma once

#include "courier.h"
#include "graph.h"
#include "worker.h"

namespace hvdtrain {

class PairHvdtrain : public Courier {
 public:
  explicit PairHvdtrain(LAMMPS_NS::LAMMPS *lmp);
  ~PairHvdtrain() override;

  void settings(int count, char **words) override;
  void coeff(int count, char **words) override;
  void init_style() override;
  double init_one(int first_type, int second_type) override;
  void compute(int eflag, int vflag) override;
  void *extract_peratom(const char *name, int &columns) override;
  void add_tally_callback(LAMMPS_NS::Compute *) override;

  bool has_supplied_model() const { return allocated && model_words.empty(); }

 private:
  std::unique_ptr<Worker> worker;
  bool worker_is_idle = true;
  std::string style_words, model_words;    // each word ends in a null character
  double cutoff = 0;
  Graph graph;
  std::vector<double> block;
  std::vector<char> exchanged;
  std::vector<double> spreads = {0};    // never empty, since `fix pair` refuses a null pointer
  double largest_spread = 0;

  void load();
  void keep_bonded_neighbours();
  void send_graph();
  void add_results();

  template <class Send, class Receive> void ask_worker(const std::string &command, Send send, Receive receive);
  void serve_worker();
  void gather_for_worker();
  void exchange_for_worker(bool to_ghosts);
};

}    // namespace hvdtrain
