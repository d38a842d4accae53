#include "tests/support/fake_gpu/fake_gpu.h"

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
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "autograd/ops/gpu.h"
#include "tests/support/fake_gpu/stand_ins.h"

namespace tessera::fake_gpu {
namespace {

// libtorch has no kernels for this type, yet lets a CPU parameter take on its data, and takes it
// for the accelerator even in a CUDA build.
constexpr c10::DeviceType kType = c10::kMTIA;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::MTIA);

thread_local bool waits_are_forbidden = false;
thread_local int on_device = 0;

Card& TheCard() {
  static auto* const card = new Card;
  return *card;
}

bool IsToRun(const std::string& call) {
  return !TheCard().on_call || TheCard().on_call(call.substr(call.rfind(':') + 1));
}

// What a capture has seen. As in a real graph, host values are frozen and addresses stay good.
struct Graph {
  std::vector<std::function<void()>> launches;
  std::vector<std::shared_ptr<void>> memory;
};
thread_local Graph* capturing = nullptr;

void Record(std::function<void()> launch) {
  if (capturing != nullptr && on_device == 0) capturing->launches.push_back(std::move(launch));
}

void NoteWait(std::string_view cause) {
  TORCH_CHECK((!waits_are_forbidden && capturing == nullptr) || on_device > 0,
              "The host waits for the device in ", cause);
}

class Guard final : public c10::impl::NoOpDeviceGuardImpl<kType> {
 public:
  c10::Device exchangeDevice(c10::Device) const override { return Device(); }
  c10::Device getDevice() const override { return Device(); }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, Device());
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getStream(device);
  }
  void block(void*, const c10::Stream&) const override {}
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void synchronizeEvent(void*) const override { NoteWait("an event"); }
};

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* const block = c10::alloc_cpu(bytes);
    if (bytes > 0) std::memset(block, 0xFF, bytes);
    if (capturing == nullptr || on_device > 0) return {block, block, &c10::free_cpu, Device()};
    using Owner = std::shared_ptr<void>;
    return {block, new Owner(capturing->memory.emplace_back(block, &c10::free_cpu)),
            [](void* owner) { delete static_cast<Owner*>(owner); }, Device()};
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
  const auto copy = [from = source.tensor_data(), to = target.tensor_data()] {
    SeenFromCpu(to).copy_(SeenFromCpu(from));
  };
  copy();
  Record(copy);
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

// With aliases of the device's tensors as they are now, and copies of the host's.
c10::IValue Frozen(const c10::IValue& value) {
  if (value.isTensorList()) {
    c10::List<at::Tensor> list;
    for (const c10::IValue& item : value.toListRef()) list.push_back(Frozen(item).toTensor());
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  const at::Tensor& x = value.toTensor();
  if (!x.is_cpu()) return x.tensor_data();
  at::Tensor copy = x.tensor_data().clone();
  if (x.unsafeGetTensorImpl()->is_wrapped_number())
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

torch::jit::Stack AllFrozen(c10::ArrayRef<c10::IValue> values) {
  torch::jit::Stack frozen;
  for (const c10::IValue& value : values) frozen.push_back(Frozen(value));
  return frozen;
}

void CopyInto(const c10::IValue& target, const c10::IValue& source) {
  if (target.isTensorList()) {
    for (size_t i = 0; i < target.toListRef().size(); ++i)
      CopyInto(target.toListRef()[i], source.toListRef()[i]);
  } else if (target.isTensor() && target.toTensor().defined() &&
             !target.toTensor().is_alias_of(source.toTensor())) {
    SeenFromCpu(target.toTensor()).copy_(SeenFromCpu(source.toTensor()));
  }
}

void Compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const OnDevice inside;
  const StandIn stand_in = StandInFor(op);
  if (stand_in == nullptr) return at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  const bool is_right = IsToRun(op.schema().name());
  stand_in(op, stack);
  if (!is_right) torch::jit::last(*stack, op.schema().returns().size())[0].toTensor().zero_();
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
  if (capturing == nullptr || on_device > 0) return Compute(op, stack);
  const torch::jit::Stack given = torch::jit::last(*stack, op.schema().arguments().size()).vec();
  Compute(op, stack);
  Record([op, arguments = AllFrozen(given),
          results = AllFrozen(torch::jit::last(*stack, op.schema().returns().size()))] {
    torch::jit::Stack again = arguments;
    Compute(op, &again);
    for (size_t i = 0; i < results.size(); ++i) CopyInto(results[i], again[i]);
  });
}

class FakeGpu final : public ops::Gpu {
 public:
  int Capability(at::Device /*device*/) const override { return TheCard().capability; }
  int64_t MemoryBytes(at::Device /*device*/) const override { return TheCard().memory_bytes; }
  int64_t CudnnVersion() const override { return TheCard().cudnn_version; }

  void Launch(const gpu::Kernel& kernel, at::Device /*device*/) const override {
    TORCH_CHECK(TheCard().capability >= 80,
                "no kernel image is available for execution on the device");
    const auto launch = [kernel] {
      if (IsToRun(std::string(ops::NameOf(kernel)))) Emulate(kernel);
    };
    launch();
    Record(launch);
  }

  // Unlike a real capture, it also runs the work, to learn the shapes.
  std::function<void()> Capture(const std::function<void()>& work,
                                at::Device /*device*/) const override {
    const auto graph = std::make_shared<Graph>();
    capturing = graph.get();
    const auto end = c10::make_scope_exit([] { capturing = nullptr; });
    work();
    return [graph] {
      const at::AutoDispatchBelowADInplaceOrView without_autograd;
      for (const auto& launch : graph->launches) launch();
    };
  }
};

TORCH_LIBRARY_IMPL(aten, MTIA, library) {
  ops::Gpu::Register(kType, new FakeGpu);
  // libtorch would make it of other calls.
  library.impl("_grouped_mm", torch::CppFunction::makeFromBoxedFunction<&RunOnCpu>());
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

UsingCard::UsingCard(Card card) : outer_(std::exchange(TheCard(), std::move(card))) {}

UsingCard::~UsingCard() { TheCard() = std::move(outer_); }

void ForbidWaits(bool on) { waits_are_forbidden = on; }

OnDevice::OnDevice() { ++on_device; }

OnDevice::~OnDevice() { --on_device; }

}  // namespace tessera::fake_gpu
