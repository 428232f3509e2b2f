// The options of version 2 that today's ops take in another form.
#include <iterator>

#include "binding/register.h"

namespace pf {

const Op& restate_options(const Op& op, Arguments& args) {
  // The caller's name was followed by its words for the arguments.
  if (const std::string_view caller = args.text("caller"); !caller.empty())
    args.set("caller", caller.substr(0, caller.find(' ')));

  if (args.has("listed_rooms")) {
    std::istringstream text{std::string(args.text("listed_rooms"))};
    args.set("listed_rooms", IntegerList(std::istream_iterator<int64_t>(text), {}));
  }

  if (op.is_gradient || !args.flag("as_fastdeploy")) return op;
  return *find_op(op.function == "dispatch" ? "prefill_permute_to_masked_gemm"
                                            : "tritonmoe_preprocess");
}

}  // namespace pf
