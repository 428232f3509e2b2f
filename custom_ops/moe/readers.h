// What several MoE ops read and check.
#pragma once

#include "binding/checks.h"
#include "moe/combine.h"
#include "moe/dispatch.h"
#include "moe/replicas.h"
#include "moe/route_and_dispatch.h"

namespace pf {

// The leading axes of `logits` are tokens, and the last holds the experts of each router in turn.
RouteParams read_route(const Call& call, const Array& logits, Scoring scoring, int num_routers = 1);

// The weights and the ids.
OutputSpecs choice_specs(const Arguments& args, const Array& logits);

// Allocates those two outputs, and the dense weights if the op describes a third.
void launch_route(Call& call, RouteParams params);

int expert_count(const Call& call, std::string_view what, int64_t count);
int row_count(const Call& call, int64_t count);
void require_choices(const Call& call, const Array& choices);

// With no spare rows, and no tables yet.
Placement read_placement(const Call& call, const Array& ids, int64_t num_experts);

// The most rows that `num_slots` can need, if each expert's are rounded up to a multiple of
// `align`.
int64_t aligned_rows(int64_t num_slots, int64_t num_experts, int64_t align);

// `x` has the placement's tokens in its leading axes.
DispatchParams read_dispatch(const Call& call, const Array& x, const Placement& placement);

void check_scales(const Call& call, const Array& scale, int64_t num_tokens);
ScaleRouting route_scales(const Array& scale, const OutputSpec& spec, ScaleLayout layout, void* to);

// These add the scratch that a placement may need.
void launch_placement(Call& call, Placement placement);
void launch_dispatch(Call& call, DispatchParams params);
void launch_route_and_dispatch(Call& call, RouteAndDispatchParams params);

// With no outputs yet.
ReplicaParams read_replicas(const Call& call);

// With no slots or weights yet.
CombineParams read_combined_rows(const Call& call, const Array& x);

// With `slots`, and `weights` if there are any.
CombineParams read_combine(const Call& call, const Array& x);

}  // namespace pf
