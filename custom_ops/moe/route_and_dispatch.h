// Routes, perhaps quantises, and dispatches. Its results are those of the three parts.
#pragma once

#include "moe/dispatch.h"
#include "moe/route.h"
#include "quant/quantize.h"

namespace pf {

// Each part reads what those before it write. In one launch, the quantiser's outputs go unused.
struct RouteAndDispatchParams {
  RouteParams route;
  QuantizeParams quantize;  // empty if the rows are copied
  DispatchParams dispatch;

  template <class Run>
  void run_parts(Run run) const {
    run(route);
    if (!quantize.is_empty()) run(quantize);
    run(dispatch);
  }
};

void run_gpu(const RouteAndDispatchParams& params, Stream stream);
void run_cpu(const RouteAndDispatchParams& params);

}  // namespace pf
