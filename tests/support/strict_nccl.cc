#include "tests/support/strict_nccl.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "parallel/backends/c10d.h"
#include "parallel/backends/checked.h"
#include "parallel/backends/shared_memory.h"
#include "tests/support/fake_gpu/fake_gpu.h"

namespace tessera {
namespace {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

class WaiterWork final : public c10d::Work {
 public:
  explicit WaiterWork(Backend::Waiter waiter) : waiter_(std::move(waiter)) {}

  bool wait(std::chrono::milliseconds) override {
    const fake_gpu::OnDevice only_the_stream_waits;
    if (waiter_) std::exchange(waiter_, nullptr)();
    return true;
  }

 private:
  Backend::Waiter waiter_;
};

void CheckExact(const at::Tensor& x, const c10d::ReduceOp& op) {
  TORCH_CHECK((op == c10d::ReduceOp::SUM || !x.is_floating_point()) && x.element_size() >= 4,
              "NCCL would round each step of this reduction, or drop a NaN");
}

// The names of the groups in `launches` that `rank` belongs to as well.
std::vector<std::string> SharedWith(const std::vector<Membership>& launches, int rank) {
  std::vector<std::string> names;
  for (const Membership& group : launches) {
    if (std::ranges::count(group.ranks, rank) > 0) names.push_back(group.name);
  }
  return names;
}

}  // namespace

class StrictNccl::Engine final : public c10d::Backend {
 public:
  Engine(StrictNccl& job, c10::intrusive_ptr<c10d::Store> store, Membership membership)
      : c10d::Backend(membership.index, membership.size()),
        job_(job),
        store_(std::move(store)),
        membership_(std::move(membership)) {}

  ~Engine() override {
    const std::scoped_lock lock(job_.mutex_);
    if (mover_) job_.broken_ += "An engine was dropped with neither a shutdown nor an abort. ";
  }

  void eagerConnectSingleDevice(at::Device device) override {
    TORCH_CHECK(getBoundDeviceId() == device, "The device must be bound first");
    NoteLaunch();
    mover_ = MakeCheckedBackend(ConnectSharedMemory(*store_, membership_, /*spin=*/false).value(),
                                membership_);
  }

  void shutdown() override {
    mover_->Run({.kind = Call::Kind::kBarrier});
    mover_.reset();
  }

  void abort() override {
    mover_.reset();
    const std::scoped_lock lock(job_.mutex_);
    ++job_.aborts_;
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    CheckExact(tensors.at(0), options.reduceOp);
    Call call{.kind = Call::Kind::kAllReduce, .output = tensors[0]};
    if (options.reduceOp == c10d::ReduceOp::MAX) call.op = ReduceOp::kMax;
    if (options.reduceOp == c10d::ReduceOp::MIN) call.op = ReduceOp::kMin;
    return Collective(std::move(call), options.asyncOp);
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return Collective({.kind = Call::Kind::kBroadcast,
                       .output = tensors.at(0),
                       .root = static_cast<int>(options.rootRank)},
                      options.asyncOp);
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input,
                              const c10d::AllgatherOptions& options) override {
    return Collective({.kind = Call::Kind::kAllGather,
                       .input = input,
                       .output = output,
                       .output_blocks = EqualBlocks(output, input)},
                      options.asyncOp);
  }

  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    CheckExact(input, options.reduceOp);
    return Collective({.kind = Call::Kind::kReduceScatter,
                       .input = input,
                       .output = output,
                       .input_blocks = EqualBlocks(input, output)},
                      options.asyncOp);
  }

  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input,
                            std::vector<int64_t>& output_blocks, std::vector<int64_t>& input_blocks,
                            const c10d::AllToAllOptions& options) override {
    return Collective({.kind = Call::Kind::kAllToAll,
                       .input = input,
                       .output = output,
                       .input_blocks = input_blocks,
                       .output_blocks = output_blocks},
                      options.asyncOp);
  }

  void startCoalescing() override { batch_ = {.kind = Call::Kind::kExchange}; }

  WorkPointer send(Tensors& tensors, int peer, int /*tag*/) override {
    Batch().sends.push_back({tensors.at(0), peer});
    return nullptr;
  }

  WorkPointer recv(Tensors& tensors, int peer, int /*tag*/) override {
    Batch().receives.push_back({tensors.at(0), peer});
    return nullptr;
  }

  WorkPointer endCoalescing() override {
    Call call = std::move(Batch());
    batch_.reset();
    return call.sends.empty() && call.receives.empty() ? nullptr
                                                       : Launch(std::move(call), /*async=*/true);
  }

 private:
  Call& Batch() {
    TORCH_CHECK(batch_.has_value(), "A message outside a batch would never meet one inside");
    return *batch_;
  }

  std::vector<int64_t> EqualBlocks(const at::Tensor& whole, const at::Tensor& block) const {
    TORCH_CHECK(whole.numel() == block.numel() * getSize() && whole.dtype() == block.dtype(),
                "NCCL needs equal blocks of one dtype");
    return std::vector<int64_t>(getSize(), block.numel());
  }

  void NoteLaunch() {
    const std::scoped_lock lock(job_.mutex_);
    job_.launches_[membership_.ranks[membership_.index]].push_back(membership_);
  }

  WorkPointer Collective(Call call, bool async) {
    TORCH_CHECK(!batch_, "A batch was left open");
    NoteLaunch();
    return Launch(std::move(call), async);
  }

  WorkPointer Launch(Call call, bool async) {
    TORCH_CHECK(mover_, "The communicator is not connected");
    call.ForEachTensor([this](const at::Tensor& x, bool) {
      TORCH_CHECK(x.is_contiguous() && x.device() == getBoundDeviceId(),
                  "NCCL needs contiguous tensors on its device");
      TORCH_CHECK(x.scalar_type() != at::kShort && !x.is_complex(), "NCCL has no ",
                  x.scalar_type());
    });
    const fake_gpu::OnDevice inside;
    auto work = c10::make_intrusive<WaiterWork>(mover_->Start(std::move(call)));
    if (async) return work;
    work->wait({});
    return nullptr;
  }

  StrictNccl& job_;
  c10::intrusive_ptr<c10d::Store> store_;
  Membership membership_;
  std::shared_ptr<tessera::Backend> mover_;
  std::optional<Call> batch_;
};

std::shared_ptr<Backend> StrictNccl::Connect(const c10::intrusive_ptr<c10d::Store>& store,
                                             const Membership& membership, at::Device device) {
  return MakeStreamBackend(c10::make_intrusive<Engine>(*this, store, membership), membership,
                           device);
}

std::string StrictNccl::BrokenRules() const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [rank, launches] : launches_) {
    for (const auto& [peer, theirs] : launches_) {
      // After a failure, one of them stops early.
      const std::vector<std::string> own = SharedWith(launches, peer);
      const std::vector<std::string> other = SharedWith(theirs, rank);
      const auto [a, b] = std::ranges::mismatch(own, other);
      if (a == own.end() || b == other.end()) continue;
      return absl::StrCat(broken_, "Rank ", rank, " launched on ", *a, " where rank ", peer,
                          " launched on ", *b, ".");
    }
  }
  return broken_;
}

}  // namespace tessera
