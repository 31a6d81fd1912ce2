// Collectives that run on the calling thread, without Horovod's negotiation. They are for calls that all ranks make in
// the same order and with sizes that they know. operations.cc includes this file, and distributed/direct.py calls it.
//
// Offsets are in bytes, with one for each rank and one for the end. A function returns null or the text of an error.

#include <algorithm>
#include <array>
#include <functional>

#include "gloo/transport/unbound_buffer.h"
#include "gloo/types.h"

namespace horovod {
namespace common {
namespace direct {

// What the Python side says about a call.
struct Call {
  int64_t tag;           // Only calls with the same tag meet, so ranks that disagree never mix their data.
  int64_t milliseconds;  // How long to wait for a rank.
  int64_t on_gpu;
  void* stream;
};

constexpr uint8_t SLOT_PREFIX = 0x40;  // Gloo's own collectives use 1 to 8.

gloo::Context* context = nullptr;

const char* Reporting(const std::function<void()>& work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

// Sends and receives that are under way together.
class Transfers {
public:
  explicit Transfers(const Call& call) : slot_(gloo::Slot::build(SLOT_PREFIX, call.tag)), limit_(call.milliseconds) {}

  void Send(int rank, char* data, int64_t bytes) {
    if (bytes > 0) {
      sends_.push_back(context->createUnboundBuffer(data, bytes));
      sends_.back()->send(rank, slot_);
    }
  }

  void Receive(int rank, char* data, int64_t bytes) {
    if (bytes > 0) {
      receives_.push_back(context->createUnboundBuffer(data, bytes));
      receives_.back()->recv(rank, slot_);
    }
  }

  void Wait() {
    for (auto& buffer : receives_) buffer->waitRecv(limit_);
    for (auto& buffer : sends_) buffer->waitSend(limit_);
  }

private:
  uint64_t slot_;
  std::chrono::milliseconds limit_;
  std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> sends_, receives_;
};

struct Span {
  int64_t start, bytes;
};

// Where the parts of `count` ranks from `first` on are. They wrap around, so there are two spans.
std::array<Span, 2> Parts(const int64_t* offsets, int first, int count) {
  int size = context->size;
  int end = std::min(first + count, size);
  return {Span{offsets[first], offsets[end] - offsets[first]}, Span{0, offsets[first + count - end]}};
}

// Bruck's algorithm: each round doubles the parts that a rank has, so any number of ranks needs log2 rounds.
void Gather(const Call& call, char* data, const int64_t* offsets) {
  int rank = context->rank, size = context->size;
  for (int distance = 1; distance < size; distance *= 2) {
    int count = std::min(distance, size - distance);
    int ahead = (rank + distance) % size, behind = (rank + size - distance) % size;
    Transfers transfers(call);
    for (Span span : Parts(offsets, ahead, count)) transfers.Receive(ahead, data + span.start, span.bytes);
    for (Span span : Parts(offsets, rank, count)) transfers.Send(behind, data + span.start, span.bytes);
    transfers.Wait();
  }
}

// The rounds of Gather in reverse leave each rank with the sum of one part. Gathering those gives all the same bits.
template <typename Real> void Sum(const Call& call, char* data, int64_t length) {
  int rank = context->rank, size = context->size;
  std::vector<int64_t> offsets(size + 1);
  for (int part = 0; part <= size; part++) offsets[part] = length * part / size * sizeof(Real);
  std::unique_ptr<char[]> arrived(new char[offsets[size]]);
  int longest = 1;
  while (2 * longest < size) longest *= 2;
  for (int distance = longest; distance >= 1; distance /= 2) {
    int count = std::min(distance, size - distance);
    int ahead = (rank + distance) % size, behind = (rank + size - distance) % size;
    auto kept = Parts(offsets.data(), rank, count);
    Transfers transfers(call);
    for (Span span : kept) transfers.Receive(behind, arrived.get() + span.start, span.bytes);
    for (Span span : Parts(offsets.data(), ahead, count)) transfers.Send(ahead, data + span.start, span.bytes);
    transfers.Wait();
    for (Span span : kept) {
      Real* total = reinterpret_cast<Real*>(data + span.start);
      Real* summand = reinterpret_cast<Real*>(arrived.get() + span.start);
      std::transform(total, total + span.bytes / sizeof(Real), summand, total, std::plus<Real>());
    }
  }
  Gather(call, data, offsets.data());
}

void AllToAll(const Call& call, char* sent, const int64_t* sent_at, char* received, const int64_t* received_at) {
  int rank = context->rank, size = context->size;
  std::copy(sent + sent_at[rank], sent + sent_at[rank + 1], received + received_at[rank]);
  Transfers transfers(call);
  for (int distance = 1; distance < size; distance++) {
    int ahead = (rank + distance) % size, behind = (rank + size - distance) % size;
    transfers.Receive(behind, received + received_at[behind], received_at[behind + 1] - received_at[behind]);
    transfers.Send(ahead, sent + sent_at[ahead], sent_at[ahead + 1] - sent_at[ahead]);
  }
  transfers.Wait();
}

#if HAVE_NCCL
// A communicator of our own, since Horovod's thread may be using its one. Calls are queued on the caller's stream.
ncclComm_t communicator = nullptr;

void Check(ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error(std::string("NCCL: ") + ncclGetErrorString(result));
}

void WithEachGpu(const std::function<void(int)>& queue) {
  int size;
  Check(ncclCommCount(communicator, &size));
  Check(ncclGroupStart());
  for (int rank = 0; rank < size; rank++) queue(rank);
  Check(ncclGroupEnd());
}
#endif

extern "C" {

// Returns whether calls in host memory can be made. They cannot if Horovod was started on MPI alone.
int horovod_direct_open() {
  if (context == nullptr && global_gloo_context.ctx != nullptr) {
    // This copy is never freed. The connections then outlast Horovod's thread, so those that a failure has broken
    // can be told from the rest.
    context = (new GlooContext(global_gloo_context))->ctx.get();
  }
  return context != nullptr;
}

// Returns whether Horovod's thread has ended, as it does soon after a connection breaks.
int horovod_direct_has_ended() { return horovod_global.shut_down; }

#if HAVE_NCCL
const char* horovod_direct_new_nccl_id(ncclUniqueId* id) {
  return Reporting([&] { Check(ncclGetUniqueId(id)); });
}

const char* horovod_direct_open_nccl(const ncclUniqueId* id, int rank, int size, int device) {
  return Reporting([&] {
    gpu_context.SetDevice(device);
    Check(ncclCommInitRank(&communicator, size, *id, rank));
  });
}
#endif

const char* horovod_direct_sum(const Call* call, char* data, int64_t length, int is_double) {
  return Reporting([&] {
#if HAVE_NCCL
    if (call->on_gpu) {
      auto type = is_double ? ncclFloat64 : ncclFloat32;
      return Check(ncclAllReduce(data, data, length, type, ncclSum, communicator, gpuStream_t(call->stream)));
    }
#endif
    is_double ? Sum<double>(*call, data, length) : Sum<float>(*call, data, length);
  });
}

const char* horovod_direct_gather(const Call* call, char* data, const int64_t* offsets) {
  return Reporting([&] {
#if HAVE_NCCL
    if (call->on_gpu) {
      return WithEachGpu([&](int rank) {
        char* part = data + offsets[rank];
        int64_t bytes = offsets[rank + 1] - offsets[rank];
        if (bytes > 0) Check(ncclBroadcast(part, part, bytes, ncclUint8, rank, communicator, gpuStream_t(call->stream)));
      });
    }
#endif
    Gather(*call, data, offsets);
  });
}

const char* horovod_direct_all_to_all(const Call* call, char* sent, const int64_t* sent_at, char* received,
                                      const int64_t* received_at) {
  return Reporting([&] {
#if HAVE_NCCL
    if (call->on_gpu) {
      return WithEachGpu([&](int rank) {
        auto stream = gpuStream_t(call->stream);
        int64_t out = sent_at[rank + 1] - sent_at[rank], in = received_at[rank + 1] - received_at[rank];
        if (out > 0) Check(ncclSend(sent + sent_at[rank], out, ncclUint8, rank, communicator, stream));
        if (in > 0) Check(ncclRecv(received + received_at[rank], in, ncclUint8, rank, communicator, stream));
      });
    }
#endif
    AllToAll(*call, sent, sent_at, received, received_at);
  });
}

}  // extern "C"
}  // namespace direct
}  // namespace common
}  // namespace horovod
