// The Python process that runs the model for one rank, and the socket to it. channel.py is the other end.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <sys/types.h>
#include <vector>

namespace hvdtrain {

struct WorkerLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Everything travels in blocks: a count of bytes, and then those bytes.
class Worker {
 public:
  // Starting one takes seconds, so a worker outlives its pair style, and serves the next one after a `clear`.
  static std::unique_ptr<Worker> hire();
  static void release(std::unique_ptr<Worker> worker);

  Worker();
  ~Worker();

  template <class Block> void send(const Block &block)
  {
    send_bytes(block.data(), block.size() * sizeof(block[0]));
  }
  void send_bytes(const void *data, int64_t bytes);

  template <class Block> void receive(Block &block)
  {
    block.resize(receive_size() / sizeof(block[0]));
    read_all(block.data(), block.size() * sizeof(block[0]));
  }
  void receive_into(void *data) { read_all(data, receive_size()); }
  std::string receive_text();

 private:
  pid_t process = 0;
  int socket = -1;
  // Each call of the system may switch processes, so small blocks travel together.
  std::vector<char> unsent;
  FILE *answers = nullptr;

  int64_t receive_size();
  void flush();
  void read_all(void *data, size_t bytes);
  [[noreturn]] void report_loss();
};

}    // namespace hvdtrain
