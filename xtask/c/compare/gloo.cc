// Gloo, which has only TCP. Its ranks are not pinned: each has a second thread, and the two would
// spin against each other on one core.
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/reduce.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <cstdlib>
#include <filesystem>

#include "library.h"

using Reduction = void (*)(void*, const void*, const void*, size_t);

const bool computes = true;
static std::shared_ptr<gloo::rendezvous::Context> context;

void start() {
  std::string folder = std::filesystem::temp_directory_path() / "ferrule-gloo-XXXXXX";
  if (!mkdtemp(folder.data())) die("start", "cannot make a folder to meet in");
  fork_ranks();
  gloo::transport::tcp::attr address("127.0.0.1");
  auto device = gloo::transport::tcp::CreateDevice(address);
  gloo::rendezvous::FileStore store(folder);
  context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
  context->connectFullMesh(store, device);
  largest(0);
  if (rank == 0) std::filesystem::remove_all(folder);
}

int finish() {
  largest(0);
  return 0;
}

void* allocate(size_t bytes) { return aligned_alloc(4096, bytes); }

double largest(double value) {
  gloo::AllreduceOptions options(context);
  options.setOutput(&value, 1);
  options.setReduceFunction(Reduction(gloo::max<double>));
  gloo::allreduce(options);
  return value;
}

template <class Options>
static Options with_buffers(void* in, void* out, size_t count) {
  Options options(context);
  options.setInput(static_cast<float*>(in), count * input_blocks());
  options.setOutput(static_cast<float*>(out), count * output_blocks());
  return options;
}

void call(void* in, void* out, size_t count) {
  if (collective == ALL_REDUCE) {
    auto options = with_buffers<gloo::AllreduceOptions>(in, out, count);
    options.setReduceFunction(Reduction(gloo::sum<float>));
    gloo::allreduce(options);
  } else if (collective == ALL_GATHER) {
    auto options = with_buffers<gloo::AllgatherOptions>(in, out, count);
    gloo::allgather(options);
  } else if (collective == ALL_TO_ALL) {
    auto options = with_buffers<gloo::AlltoallOptions>(in, out, count);
    gloo::alltoall(options);
  } else if (collective == REDUCE) {
    auto options = with_buffers<gloo::ReduceOptions>(in, out, count);
    options.setRoot(0);
    options.setReduceFunction(Reduction(gloo::sum<float>));
    gloo::reduce(options);
  } else if (collective == BROADCAST) {
    gloo::BroadcastOptions options(context);
    options.setOutput(static_cast<float*>(rank ? out : in), count);
    options.setRoot(0);
    gloo::broadcast(options);
  } else {
    die("reduce_scatter", "Gloo has it only in place");
  }
}
