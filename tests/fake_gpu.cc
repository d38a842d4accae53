#include "tests/fake_gpu.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/MTIAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <memory>
#include <optional>
#include <set>
#include <string>

namespace tessera::fake_gpu {
namespace {

// libtorch has no kernels for this type, yet lets a CPU parameter take on its data, and takes it
// for the accelerator even in a CUDA build.
constexpr c10::DeviceType kType = c10::kMTIA;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::MTIA);

thread_local bool waits_are_forbidden = false;
thread_local int on_device = 0;

void NoteWait(std::string_view cause) {
  TORCH_CHECK(!waits_are_forbidden || on_device > 0, "The host waits for the device in ", cause);
}

class Guard final : public c10::impl::NoOpDeviceGuardImpl<kType> {
 public:
  c10::Device exchangeDevice(c10::Device) const override { return Device(); }
  c10::Device getDevice() const override { return Device(); }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, Device());
  }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void synchronizeEvent(void*) const override { NoteWait("an event"); }
};

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* const block = c10::alloc_cpu(bytes);
    if (bytes > 0) std::memset(block, 0xFF, bytes);
    return {block, block, &c10::free_cpu, Device()};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

class Hooks final : public at::MTIAHooksInterface {
 public:
  explicit Hooks(at::MTIAHooksArgs) {}
  bool hasMTIA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

// libtorch dictates how a device registers, and what its kernels return.
// NOLINTBEGIN(bugprone-throwing-static-initialization, bugprone-return-const-ref-from-parameter)
const c10::Registerer<std::string, std::unique_ptr<at::MTIAHooksInterface>, at::MTIAHooksArgs>
    hooks("MTIAHooks", at::MTIAHooksRegistry(),
          [](at::MTIAHooksArgs args) -> std::unique_ptr<at::MTIAHooksInterface> {
            return std::make_unique<Hooks>(args);
          });
Allocator allocator;
C10_REGISTER_GUARD_IMPL(MTIA, Guard)

at::Tensor SeenFromCpu(const at::Tensor& x) {
  return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.scalar_type());
}

at::Tensor Empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor EmptyStrided(at::IntArrayRef size, at::IntArrayRef stride,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& Resize(const at::Tensor& self, at::IntArrayRef size,
                         std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  TORCH_CHECK(self.numel() == 0, "The fake GPU resizes only empty tensors");
  const at::Tensor fresh = at::empty(size, self.options());
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  self.unsafeGetTensorImpl()->set_sizes_and_strides(size, fresh.strides(), 0);
  return self;
}

// NOLINTEND(bugprone-throwing-static-initialization, bugprone-return-const-ref-from-parameter)

at::Tensor CopyFrom(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (source.device() != target.device() && !non_blocking) NoteWait("a copy");
  SeenFromCpu(target).copy_(SeenFromCpu(source));
  return target;
}

at::Tensor CopyFromAndResize(const at::Tensor& source, const at::Tensor& target) {
  return CopyFrom(source, Resize(target, source.sizes(), {}), /*non_blocking=*/false);
}

void CheckOneDevice(const c10::IValue& argument, const std::string& op) {
  if (argument.isTensorList()) {
    for (const c10::IValue& item : argument.toListRef()) CheckOneDevice(item, op);
  } else if (argument.isTensor() && argument.toTensor().defined()) {
    const at::Tensor& x = argument.toTensor();
    TORCH_CHECK(!x.is_cpu() || x.dim() == 0, op, " got tensors on the device and on the CPU");
  }
}

void RunOnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // The host needs the value of the first, and the shape of the others' results.
  static const auto* const waiting =
      new std::set<std::string>{"aten::_local_scalar_dense", "aten::equal",   "aten::nonzero",
                                "aten::masked_select",       "aten::_unique", "aten::_unique2"};
  const std::string& name = op.schema().name();
  if (waiting->contains(name)) NoteWait(name);
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    CheckOneDevice(argument, name);
  }
  const OnDevice inside;
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

TORCH_LIBRARY_IMPL(aten, MTIA, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("resize_", Resize);
  library.impl("_copy_from", CopyFrom);
  library.impl("_copy_from_and_resize", CopyFromAndResize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, MTIA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&RunOnCpu>());
}

}  // namespace

c10::Device Device() { return {kType, 0}; }

void ForbidWaits(bool on) { waits_are_forbidden = on; }

OnDevice::OnDevice() { ++on_device; }

OnDevice::~OnDevice() { --on_device; }

}  // namespace tessera::fake_gpu
