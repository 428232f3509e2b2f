#include "binding/paddle.h"

#include <cstring>

#include "common/cpu.h"
#include "common/device.h"
#include "common/philox.h"
#include "common/repeat.h"

namespace pf {
namespace {

constexpr int64_t kLargeCopy = 1 << 20;  // values

struct EndOfRehearsal {};

// A tensor without values may have no allocation, and then it has no place.
paddle::Place place_of(const phi::DenseTensor& tensor) {
  try {
    return tensor.place();
  } catch (const std::exception&) {
    return paddle::CPUPlace();
  }
}

paddle::Tensor empty(const Shape& shape, paddle::DataType dtype, const paddle::Place& place) {
  return paddle::experimental::empty(paddle::IntArray(shape.begin(), shape.rank()), dtype, place);
}

#if PF_PADDLE_MAJOR >= 3
paddle::Tensor empty_for_stream(const Shape& shape, paddle::DataType dtype,
                                const paddle::Place& place, Stream) {
  return empty(shape, dtype, place);
}
#else
// Paddle 2 allocates from the default stream's pool even under stream_guard. A block freed while
// its kernel was still queued, as scratch always is, would then go to a call on another stream.
paddle::Tensor empty_for_stream(const Shape& shape, paddle::DataType dtype,
                                const paddle::Place& place, Stream stream) {
  struct Pool : phi::Allocator {
    AllocationPtr Allocate(size_t bytes) override {
      if (place.GetType() != phi::AllocationType::GPU) {
        return phi::memory_utils::Alloc(place, bytes);
      }
      return phi::memory_utils::Alloc(phi::GPUPlace(place.GetDeviceId()), bytes, stream);
    }
    paddle::Place place;
    phi::Stream stream;
  } pool;
  pool.place = place;
  pool.stream = phi::Stream(reinterpret_cast<phi::StreamId>(stream));

  // Paddle must make the DenseTensor: its size depends on how Paddle was built.
  paddle::Tensor tensor = empty({0}, dtype, place);
  dense(tensor).Resize(phi::DDim(shape.begin(), shape.rank()));
  if (shape.numel() > 0) dense(tensor).AllocateFrom(&pool, dtype);
  return tensor;
}
#endif

#ifdef PF_WITH_KERNELS
bool has_kernels_for(const paddle::Place& place) {
  return place.GetType() ==
         (device::runs_on_host_memory() ? phi::AllocationType::CPU : phi::AllocationType::GPU);
}

// Paddle allocates on the current device and takes its stream, whatever device a tensor is on.
class DeviceScope {
 public:
  explicit DeviceScope(const paddle::Place& place)
      : previous_(place.GetType() == phi::AllocationType::GPU
                      ? device::exchange(place.GetDeviceId())
                      : -1) {}

  ~DeviceScope() {
    try {
      if (previous_ >= 0) device::exchange(previous_);
    } catch (const std::runtime_error&) {
      // The device has failed, and the next call reports it.
    }
  }

 private:
  int previous_;
};
#else
bool has_kernels_for(const paddle::Place&) { return false; }

struct DeviceScope {
  explicit DeviceScope(const paddle::Place&) {}
};
#endif

}  // namespace

std::ostream& operator<<(std::ostream& out, DType dtype) {
  return dtype == DType::kOther ? out << "another type"
                                : out << phi::DataTypeToString(to_paddle(dtype));
}

Array to_array(const Arguments& args, std::string_view name, const paddle::Tensor& source) {
  args.require<TypeError>(source.is_dense_tensor(), name,
                          " must be a dense tensor, and not a distributed or sparse one");
  phi::DenseTensor& tensor = dense(source);
  const int64_t* dims = tensor.dims().Get();
  Array array{.name = name,
              .present = true,
              .shape = {dims, dims + max(tensor.dims().size(), 0)},
              .dtype = from_paddle(tensor.dtype()),
              .source = &source};
  array.row_stride = array.shape[-1];
  if (array.shape.numel() == 0) return array;

  args.require(tensor.initialized(), name, " holds no data");
  array.data = tensor.data();

  // The stride of an axis of length 1 means nothing.
  const int64_t* strides = tensor.strides().Get();
  int64_t packed = 1;
  for (int axis = array.shape.rank() - 1; axis >= 0; packed *= dims[axis--])
    array.contiguous &= dims[axis] == 1 || strides[axis] == packed;
  if (array.contiguous) return array;

  const int last = array.shape.rank() - 1;
  array.is_matrix = last > 0;
  array.column_stride = dims[last] == 1 ? 1 : strides[last];
  int64_t rows = 1;
  for (int axis = last - 1; axis >= 0; rows *= dims[axis--]) {
    if (rows == 1) array.row_stride = strides[axis];
    array.is_matrix &= dims[axis] == 1 || strides[axis] == rows * array.row_stride;
  }
  return array;
}

struct Call::Tensors {
  const CopyView& copy_view;
  paddle::Place place = paddle::CPUPlace();
  std::vector<paddle::Tensor> outputs, temporaries;
  bool was_rehearsed = false;
};

Call::Call(const Op& op, Arguments args, Tensors& tensors)
    : Arguments(std::move(args)), op_(op), tensors_(tensors) {}

std::vector<paddle::Tensor> Call::run(const Op& op, Arguments args, const CopyView& copy_view) {
  const cpu::DefaultFloatMode float_mode;  // options are rounded, and checked, on this thread
  Tensors tensors{copy_view};
  Call call(op, std::move(args), tensors);
  call.choose_place();
  const DeviceScope scope(tensors.place);
  if (call.runs_kernels_)
    call.stream_ = stream_of(*call.Arguments::operator[](op.inputs[0]).source);
  try {
    op.run(call);
  } catch (const std::bad_alloc&) {
    call.refuse<MemoryError>("out of host memory");
  }
  call.check_options();
  return std::move(tensors.outputs);
}

void Call::choose_place() {
  const Array& first = Arguments::operator[](op_.inputs[0]);
  tensors_.place = place_of(dense(*first.source));

  // A nonce only keeps graph passes from merging or folding a call.
  const Argument* nonce = find("nonce");
  for (const Argument& argument : all()) {
    const auto* array = std::get_if<Array>(&argument.value);
    if (!array || !array->data || &argument == nonce) continue;
    const paddle::Place& place = dense(*array->source).place();
    require(place == tensors_.place, array->name, " is on ", place, " but ", first.name, " is on ",
            tensors_.place);
  }
  runs_kernels_ = has_kernels_for(tensors_.place);
  require(runs_kernels_ || tensors_.place.GetType() == phi::AllocationType::CPU,
          "this build has no kernels for ", tensors_.place);
}

// A gradient gets all the options of its op, and needs only some.
void Call::check_options() const {
  if (is_rehearsal_) throw EndOfRehearsal{};
  if (!op_.is_gradient) require_all_read();
}

// Runs the op's checks, up to its first allocation or launch, as if every view had been copied. A
// view can stand for far more values than it holds, and a refusal must not wait for their copy.
void Call::rehearse() const {
  Call rehearsal = *this;
  rehearsal.is_rehearsal_ = tensors_.was_rehearsed = true;
  try {
    op_.run(rehearsal);
  } catch (const EndOfRehearsal&) {
  }
}

const Array& Call::operator[](std::string_view name) const {
  const Array& array = Arguments::operator[](name);
  if (array.contiguous) return array;
  if (op_.updates_input && name == op_.inputs[0]) return updated(name);
  require(bool{tensors_.copy_view}, array.name, " must be contiguous");
  if (is_rehearsal_) {
    alignas(256) static char unread;
    Array imagined{.name = array.name, .present = true, .shape = array.shape, .dtype = array.dtype};
    imagined.data = &unread;
    imagined.row_stride = array.shape[-1];
    return std::get<Array>(find(name)->value = imagined);
  }
  if (array.shape.numel() > kLargeCopy && !tensors_.was_rehearsed) rehearse();

  const paddle::Tensor& copy = tensors_.temporaries.emplace_back(tensors_.copy_view(name));
  Array copied = to_array(*this, array.name, copy);
  copied.source = array.source;
  copied.is_copy = true;
  return std::get<Array>(find(name)->value = copied);
}

const Array& Call::updated(std::string_view name) const {
  const Array& array = Arguments::operator[](name);
  require(array.contiguous && !array.is_copy, array.name,
          " is updated in place, so it must be contiguous");
  return array;
}

const Array& Call::rows(std::string_view name) const {
  const Array& array = view(name);
  return array.column_stride == 1 && array.row_stride >= array.shape[-1] ? array : (*this)[name];
}

const Array& Call::view(std::string_view name) const {
  const Array& array = Arguments::operator[](name);
  return array.is_matrix ? array : (*this)[name];
}

Array Call::repeated(std::string_view name, int64_t count) const {
  Array array = (*this)[name];
  const int bytes = size_of(array.dtype);
  const RepeatParams params{array.data, scratch_bytes(count * bytes), bytes, count};
  run_here(params);
  array.shape = {count};
  array.data = params.to;
  return array;
}

paddle::Tensor Call::allocate(const OutputSpec& spec) const {
  if (is_rehearsal_) throw EndOfRehearsal{};

  // With strides, the storage is as long as the outermost axis reaches.
  int64_t reach = 0, bytes = 0;
  for (int axis = 0; axis < spec.strides.rank(); ++axis) {
    reach = max(reach, spec.shape[axis] * spec.strides[axis]);
  }
  // Paddle 2 takes an output without storage for one that was never set.
  const bool is_empty = spec.shape.numel() == 0;
  const Shape storage = is_empty ? Shape{1} : reach > 0 ? Shape{reach} : spec.shape;
  require<MemoryError>(
      storage.numel() >= 0 &&
          !__builtin_mul_overflow(storage.numel(), 2 * size_of(spec.dtype), &bytes),
      "cannot allocate ", spec.shape);

  paddle::Tensor tensor;
  try {
    tensor = empty_for_stream(storage, to_paddle(spec.dtype), tensors_.place, stream_);
  } catch (const std::exception& error) {
    refuse<MemoryError>("cannot allocate ", spec.shape, " of ", spec.dtype, ": ", error.what());
  }

#ifdef PF_WITH_KERNELS
  // Under the emulator, memory that no kernel wrote reads as NaN, or as -1.
  if (device::runs_on_host_memory()) {
    std::memset(tensor.data(), 0xff, storage.numel() * size_of(spec.dtype));
  }
#endif

  if (is_empty || reach > 0) dense(tensor).Resize(phi::DDim(spec.shape.begin(), spec.shape.rank()));
  if (!is_empty && reach > 0) {
    dense(tensor).set_strides(phi::DDim(spec.strides.begin(), spec.strides.rank()));
  }
  return tensor;
}

std::vector<Array> Call::allocate_outputs() {
  std::vector<Array> arrays;
  for (const OutputSpec& spec : op_.infer(*this)) {
    paddle::Tensor& tensor = tensors_.outputs.emplace_back(allocate(spec));
    arrays.push_back({.present = true,
                      .shape = spec.shape,
                      .dtype = spec.dtype,
                      .data = spec.shape.numel() ? tensor.data() : nullptr});
  }
  return arrays;
}

void* Call::scratch_bytes(int64_t bytes) const {
  if (bytes == 0) return nullptr;
  return tensors_.temporaries.emplace_back(allocate({{bytes}, DType::kUint8})).data();
}

const void* Call::upload_bytes(const void* values, int64_t bytes) const {
  void* copy = scratch_bytes(bytes);
  if (!copy) return nullptr;
#ifdef PF_WITH_KERNELS
  if (runs_kernels_) return device::upload(copy, values, bytes, stream_), copy;
#endif
  return std::memcpy(copy, values, bytes);
}

void Call::call_back(std::string_view name) const {
  check_options();
  const Argument* argument = find(name);
  const auto* method = argument ? std::get_if<Foreign>(&argument->value) : nullptr;
  require<TypeError>(method && method->call, name, " must be a method");
  method->call(method->object);
}

bool Call::is_capturing() const {
#ifdef PF_WITH_KERNELS
  if (runs_kernels_) return device::is_capturing(stream_);
#endif
  return false;
}

uint64_t Call::fresh_seed() const {
  if (is_rehearsal_) return 0;
  if (tensors_.place.GetType() == phi::AllocationType::CPU) {
    return phi::DefaultCPUGenerator()->Random64();
  }
  // Paddle's kernels use the high counter word for small thread numbers; ours stays clear of it.
  const auto [seed, offset] =
      phi::DefaultCUDAGenerator(tensors_.place.GetDeviceId())->IncrementOffset(4);
  return philox(seed, {offset, ~uint64_t{0}}).low;
}

}  // namespace pf
