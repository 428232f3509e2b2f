#include "binding/paddle.h"

#include <cstring>

#include "common/device.h"
#include "common/philox.h"

namespace pf {
namespace {

// Whether "x@OPTIONAL" or "beta: float" declares `name`.
bool declares(const std::string& declaration, std::string_view name) {
  if (declaration.size() < name.size()) return false;
  const std::string_view rest = std::string_view(declaration).substr(name.size());
  return (rest.empty() || rest[0] == ':' || rest == "@OPTIONAL") &&
         declaration.compare(0, name.size(), name) == 0;
}

int find(const std::vector<std::string>& declarations, std::string_view name) {
  for (size_t i = 0; i < declarations.size(); ++i) {
    if (declares(declarations[i], name)) return i;
  }
  return -1;
}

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

Arguments::Arguments(const Op& op, std::vector<Attribute> attributes)
    : op_(op), attributes_(std::move(attributes)) {
  inputs_.reserve(op.inputs.size());
}

void Arguments::add_input(Array array) {
  const std::string& declaration = op_.inputs.at(inputs_.size());
  array.name = std::string_view(declaration).substr(0, declaration.find('@'));
  inputs_.push_back(array);
}

const Array& Arguments::operator[](std::string_view name) const {
  static const Array absent;
  const size_t index = find(op_.inputs, name);
  return index < inputs_.size() ? inputs_[index] : absent;
}

const Attribute* Arguments::scalar_form(std::string_view name) const {
  for (size_t i = 0; i < attributes_.size(); ++i) {
    const std::string_view declaration = op_.attributes[i];
    if (declaration.substr(0, name.size()) == name &&
        declaration.substr(name.size(), 8) == "_scalar:")
      return &attributes_[i];
  }
  return nullptr;
}

const Attribute& Arguments::attribute(std::string_view name) const {
  return attributes_.at(find(op_.attributes, name));
}

Shape Arguments::dims(std::string_view name) const {
  const auto& dims = std::get<std::vector<int64_t>>(attribute(name));
  return {dims.data(), dims.data() + dims.size()};
}

struct Call::Tensors {
  paddle::Place place = paddle::CPUPlace();
  std::vector<paddle::Tensor> outputs, scratch;
};

Call::Call(const Op& op, std::vector<Attribute> attributes, Tensors& tensors)
    : Arguments(op, std::move(attributes)), name_(op.name), tensors_(tensors) {}

std::vector<paddle::Tensor> Call::run(const Op& op, const std::vector<paddle::Tensor>& inputs,
                                      std::vector<Attribute> attributes) {
  Tensors tensors;
  Call call(op, std::move(attributes), tensors);
  call.bind(inputs);
  const DeviceScope scope(tensors.place);
  if (call.runs_kernels_) call.stream_ = stream_of(inputs[0]);
  try {
    op.run(call);
  } catch (const std::bad_alloc&) {
    call.require<MemoryError>(false, "out of host memory");
  }
  return std::move(tensors.outputs);
}

void Call::bind(const std::vector<paddle::Tensor>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::string_view declaration = op_.inputs[i];
    const std::string_view name = declaration.substr(0, declaration.find('@'));

    // A nonce only keeps graph passes from merging or folding a call.
    if (!inputs[i].defined() || (i > 0 && name == "nonce")) {
      require<TypeError>(declaration.find("@OPTIONAL") != declaration.npos, name,
                         " must be a tensor");
      add_input({});
      continue;
    }

    require<TypeError>(inputs[i].is_dense_tensor(), name, " must be a dense tensor");
    phi::DenseTensor& tensor = dense(inputs[i]);
    const int64_t* dims = tensor.dims().Get();
    Array array{
        name, true, {dims, dims + max(tensor.dims().size(), 0)}, from_paddle(tensor.dtype())};
    if (i == 0) tensors_.place = place_of(tensor);
    if (array.shape.numel() != 0) {
      require(tensor.initialized(), name, " holds no data");
      require(tensor.place() == tensors_.place, name, " is on ", tensor.place(), " but ",
              op_.inputs[0], " is on ", tensors_.place);
      array.data = tensor.data();
    }
    add_input(array);
  }
  runs_kernels_ = has_kernels_for(tensors_.place);
  require(runs_kernels_ || tensors_.place.GetType() == phi::AllocationType::CPU,
          "this build has no kernels for ", tensors_.place);
}

paddle::Tensor Call::allocate(const OutputSpec& spec) const {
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
    require<MemoryError>(false, "cannot allocate ", spec.shape, " of ", spec.dtype, ": ",
                         error.what());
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
    arrays.push_back(
        {"", true, spec.shape, spec.dtype, spec.shape.numel() ? tensor.data() : nullptr});
  }
  return arrays;
}

void* Call::scratch_bytes(int64_t bytes) {
  if (bytes == 0) return nullptr;
  return tensors_.scratch.emplace_back(allocate({{bytes}, DType::kUint8})).data();
}

bool Call::is_capturing() const {
#ifdef PF_WITH_KERNELS
  if (runs_kernels_) return device::is_capturing(stream_);
#endif
  return false;
}

uint64_t Call::fresh_seed() const {
  if (tensors_.place.GetType() == phi::AllocationType::CPU) {
    return phi::DefaultCPUGenerator()->Random64();
  }
  // Paddle's kernels use the high counter word for small thread numbers; ours stays clear of it.
  const auto [seed, offset] =
      phi::DefaultCUDAGenerator(tensors_.place.GetDeviceId())->IncrementOffset(4);
  return philox(seed, {offset, ~uint64_t{0}}).low;
}

}  // namespace pf
