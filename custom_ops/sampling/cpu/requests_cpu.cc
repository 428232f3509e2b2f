// The end of a Sampler's step on the CPU.
#include <unordered_set>

#include "sampling/core/request_step.h"

namespace pf {

void run_cpu(const AdvanceParams& params) {
  const RequestBatch& batch = params.emit.rules;
  std::unordered_set<int64_t> slots;
  for (uint32_t request = 0; request < params.emit.num_outputs; ++request) {
    const bool is_idle = !slots.insert(batch.slots[request]).second;
    RequestAt own = is_idle ? RequestAt{nullptr, {}, request, 0} : batch.at(request, 0);
    int64_t tokens[kMaxDrafts + 1];
    const End end = emit_request(params.emit, request, is_idle, tokens);
    for (; own.position < params.emit.verify.per_request(); ++own.position)
      params.append(own, tokens[own.position], end);
  }
}

}  // namespace pf
