// The options of `route`, for it and for the op that also dispatches.
#pragma once

#include "moe/readers.h"

namespace pf {

// With no outputs yet. It takes the ids that the argument `ids` may give.
RouteParams read_routing(const Call& call, Name ids);

// With several routers, launches the sum of their scores, and makes `params` route by that.
void sum_routers(Call& call, RouteParams& params);

}  // namespace pf
