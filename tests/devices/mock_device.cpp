// A second device for machines without a GPU. Its memory is the host's and its kernels are the
// CPU's, but it keeps CUDA's rules on mixing devices, and counts what would stall a real GPU.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <set>
#include <string>

// Python reads and writes these through ctypes.
extern "C" {
int64_t waits = 0;
int64_t uploads = 0;
int64_t kernels = 0;
int64_t largest_allocation = INT64_MAX;
}

namespace {

using at::Tensor;
using Names = std::set<std::string>;

const c10::Device DEVICE(c10::kPrivateUse1, 0);

// On CUDA the host reads a value, a size or an error code of these before it can go on.
const Names WAITING = {
    "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
    "aten::bincount", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
    "aten::repeat_interleave", "aten::_linalg_svd", "aten::_linalg_eigh", "aten::linalg_eig"};
// These alone take tensors of indices from the CPU.
const Names INDEXING = {"aten::index", "aten::_index_put_impl_"};
// Most kernels take a single number from the CPU as an argument. These do not.
const Names WITHOUT_HOST_SCALARS = {
    "aten::cat", "aten::mm", "aten::bmm", "aten::addmm", "aten::gather", "aten::clamp"};

// The copies that lend a tensor to a CPU kernel are ours, and must not be counted.
thread_local bool lending = false;

struct Lending {
  bool before = std::exchange(lending, true);
  ~Lending() { lending = before; }
};

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, int64_t(bytes) <= largest_allocation, "mock out of memory");
    void* data = c10::alloc_cpu(std::max<size_t>(bytes, 1));
    return {data, data, c10::free_cpu, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

const c10::DispatchKeySet ON_DEVICE(c10::DispatchKey::PrivateUse1);

Tensor empty(
    c10::IntArrayRef sizes, std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
    std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, ON_DEVICE, c10::dtype_or_default(type), format);
}

Tensor empty_strided(
    c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> type,
    std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(
      sizes, strides, &memory, ON_DEVICE, c10::dtype_or_default(type));
}

Tensor seen_from_the_cpu(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto options = tensor.options().device(c10::kCPU);
  Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor copy(const Tensor& from, const Tensor& to, bool /*non_blocking*/) {
  if (!to.numel()) return to;
  if (!lending) ++(to.is_cpu() ? waits : from.is_cpu() ? uploads : kernels);
  seen_from_the_cpu(to).copy_(seen_from_the_cpu(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  if (from.sizes() != to.sizes()) to.resize_(from.sizes());
  return copy(from, to, false);
}

void check_index(const Tensor& indexed, const Tensor& index) {
  TORCH_CHECK(index.is_cpu() || !indexed.is_cpu(), "A CPU tensor has indices on the mock device");
  uploads += index.is_cpu();
  waits += !index.is_cpu() && index.scalar_type() == c10::kBool;
}

void check_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values) {
  const std::string& name = schema.name();
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    TORCH_CHECK(!values[i].isGenerator(), name, " got a CPU generator for the mock device");
    bool listed = values[i].isList();
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    for (const c10::IValue& value : listed ? values[i].toListRef() : values.slice(i, 1)) {
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      const Tensor& tensor = value.toTensor();
      if (listed && INDEXING.count(name)) {
        check_index(values[0].toTensor(), tensor);
      } else if (tensor.is_cpu()) {
        bool number = !tensor.dim() && !written && !WITHOUT_HOST_SCALARS.count(name);
        TORCH_CHECK(number, "Expected all tensors to be on the same device, but ", name, " got ",
                    argument.name(), " on the CPU");
      }
    }
  }
}

void run_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  check_arguments(schema, torch::jit::last(*stack, schema.arguments().size()));
  ++kernels;
  waits += WAITING.count(schema.name());
  Lending scope;
  at::native::cpu_fallback(op, stack);
}

// A view touches no values, so the CPU's code makes one that shares the device's memory.
void make_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void run_in_bfloat16(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  for (auto value = stack->end() - op.schema().arguments().size(); value < stack->end(); ++value) {
    if (value->isTensor() && value->toTensor().scalar_type() == c10::kFloat) {
      *value = value->toTensor().to(c10::kBFloat16);
    }
  }
  op.callBoxed(stack);
}

}  // namespace

REGISTER_ALLOCATOR(c10::kPrivateUse1, &memory)

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_the_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  for (const char* name :
       {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
        "resize_", "is_set_to", "set_.source_Tensor", "set_.source_Storage",
        "set_.source_Storage_storage_offset"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<make_view>());
  }
  // PyTorch's defaults for these would refuse an unknown device, or hide the arguments from us.
  for (const char* name :
       {"convolution", "convolution_backward", "index.Tensor", "native_layer_norm",
        "native_group_norm", "conj_physical_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_the_cpu>());
  }
}

// Autocast lowers the products, as on CUDA, and leaves all else as it is.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (const char* name :
       {"linear", "conv2d", "matmul", "addmm", "bmm", "scaled_dot_product_attention"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_in_bfloat16>());
  }
}

// The copies above resolve conjugates themselves. PyTorch's own way would call them for ever.
#define COPY_AS_GIVEN(key)                                                         \
  TORCH_LIBRARY_IMPL(aten, key, library) {                                         \
    library.impl("_copy_from", torch::CppFunction::makeFallthrough());             \
    library.impl("_copy_from_and_resize", torch::CppFunction::makeFallthrough());  \
  }
COPY_AS_GIVEN(Conjugate)
COPY_AS_GIVEN(Negative)
