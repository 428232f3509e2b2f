#include "common/device.h"

namespace pf::device {

const char* name() { return runtime::kName; }

bool runs_on_host_memory() { return runtime::kRunsOnHostMemory; }

int exchange(int id) {
  const int previous = runtime::device();
  if (id != previous) runtime::set_device(id);
  return previous;
}

bool is_capturing(Stream stream) { return runtime::is_capturing(stream); }

void upload(void* to, const void* from, size_t bytes, Stream stream) {
  runtime::upload(to, from, bytes, stream);
}

}  // namespace pf::device
