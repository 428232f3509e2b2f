// Hands our ops to Paddle when the Python package asks, and not when the library loads.
//
// Paddle credits an op to whichever library it loads next. If ours came in as a dependency of
// another, that library's generated Python would look for our ops in itself, and fail to import.
//
// Paddle also copies its whole table of eager ops at every eager call of any custom op. Our direct
// entry needs no row there, so only an op whose gradient is wanted gets one.
#pragma once

#include <string>

#include "binding/call.h"

namespace pf {

// For graphs, saved programs and the Predictor, each op as `static_op_pf_<name>`.
void register_for_graphs();

// Declares the op again under a name of its own, and returns that. Paddle's next
// `load_op_meta_info_and_register_op` then puts it into the eager table.
std::string declare_for_autograd(const Op& op);

}  // namespace pf
