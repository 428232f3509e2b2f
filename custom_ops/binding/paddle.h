// Paddle's headers, and the differences between its versions.
#pragma once

// With these defined, Paddle's headers pull in cuBLAS and cuDNN, or MIOpen and rocBLAS, which a
// user's toolkit may lack. Nothing that we use changes layout with them. Only stream.cc needs one.
#undef PADDLE_WITH_CUDA
#undef PADDLE_WITH_HIP

#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"
#include "paddle/phi/core/generator.h"
#if PF_PADDLE_MAJOR < 3
#include "paddle/phi/common/memory_utils.h"
#endif

#include "binding/call.h"

namespace pf {

#if PF_PADDLE_MAJOR >= 3
constexpr auto kPaddleFp8 = paddle::DataType::FLOAT8_E4M3FN;
#define PF_PADDLE_TYPE_ERROR InvalidType
#else
constexpr auto kPaddleFp8 = paddle::DataType::UINT8;
#define PF_PADDLE_TYPE_ERROR InvalidArgument
#endif

constexpr std::pair<DType, paddle::DataType> kPaddleTypes[] = {
    {DType::kFloat, paddle::DataType::FLOAT32},
    {DType::kBFloat16, paddle::DataType::BFLOAT16},
    {DType::kHalf, paddle::DataType::FLOAT16},
    {DType::kInt64, paddle::DataType::INT64},
    {DType::kInt32, paddle::DataType::INT32},
    {DType::kBool, paddle::DataType::BOOL},
    {DType::kUint8, paddle::DataType::UINT8},
    {DType::kInt16, paddle::DataType::INT16},
    {DType::kInt8, paddle::DataType::INT8},
    {DType::kDouble, paddle::DataType::FLOAT64},
    {DType::kFp8, kPaddleFp8},
};

inline DType from_paddle(paddle::DataType type) {
  for (const auto& [ours, theirs] : kPaddleTypes) {
    if (theirs == type) return ours;
  }
  return DType::kOther;
}

// Shape inference may meet a type that the op will refuse; any answer will do for that.
inline paddle::DataType to_paddle(DType type) {
  for (const auto& [ours, theirs] : kPaddleTypes) {
    if (ours == type) return theirs;
  }
  return paddle::DataType::FLOAT32;
}

inline phi::DenseTensor& dense(const paddle::Tensor& tensor) {
  return static_cast<phi::DenseTensor&>(*tensor.impl());
}

// The result points to `source`.
Array to_array(const Arguments& args, std::string_view name, const paddle::Tensor& source);

Stream stream_of(const paddle::Tensor& tensor);

// Only Paddle's own exception type gets out of every executor without an abort.
template <class Body>
auto with_paddle_errors(const Op& op, Body body) {
  try {
    return body();
  } catch (const ValueError& error) {
    PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
  } catch (const TypeError& error) {
    PADDLE_THROW(common::errors::PF_PADDLE_TYPE_ERROR("%s", error.what()));
  } catch (const MemoryError& error) {
    PADDLE_THROW(common::errors::ResourceExhausted("%s", error.what()));
  } catch (const std::exception& error) {
    PADDLE_THROW(common::errors::PreconditionNotMet("%s: %s", op.function, error.what()));
  }
}

}  // namespace pf
