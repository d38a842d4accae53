#include "parallel/group.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <utility>

#include "parallel/call_history.h"
#include "parallel/timeline.h"

namespace tessera {
namespace {

thread_local std::chrono::nanoseconds time_waited{};

// Returns the tensor flattened and detached. The result is a view if the tensor is contiguous.
at::Tensor Flat(const at::Tensor& tensor) { return tensor.detach().contiguous().view(-1); }

int64_t WrapDim(int64_t dim, const at::Tensor& tensor) {
  return c10::maybe_wrap_dim(dim, tensor.dim(), /*wrap_scalar=*/false);
}

// Returns the number of elements in each block when `dim` is split into `lengths`.
std::vector<int64_t> Blocks(at::IntArrayRef shape, int64_t dim, at::IntArrayRef lengths) {
  const int64_t elements_an_index = c10::multiply_integers(Resized(shape, dim, 1));
  std::vector<int64_t> blocks = lengths.vec();
  for (int64_t& block : blocks) block *= elements_an_index;
  return blocks;
}

// Whether slices along `dim` follow each other in the memory of a contiguous tensor.
bool IsOutermost(at::IntArrayRef shape, int64_t dim) {
  return c10::multiply_integers(shape.slice(0, dim)) == 1;
}

// A flat tensor for a backend to write, and the step that then moves its values into `tensor`.
std::pair<at::Tensor, std::function<at::Tensor()>> Writable(const at::Tensor& tensor) {
  const at::Tensor flat = Flat(tensor);
  return {flat, [tensor, flat] {
            if (!tensor.is_contiguous()) tensor.detach().copy_(flat.view(tensor.sizes()));
            return tensor;
          }};
}

// Labels a call with its group, number and caller, and records it on the Timeline and in the
// CallHistory.
class Tracked {
 public:
  Tracked(Call& call, const std::shared_ptr<const Membership>& group, Backend& backend)
      : timed_(call, group), history_(group->history) {
    call.group = group->name;
    call.number = backend.NumberNextCall();
    call.caller = Span::Path();
    if (history_) entry_ = history_->Add(Describe(call, *group));
  }

  void Wait(const std::function<void()>& wait) const {
    Mark(CallHistory::State::kAwaited);
    const auto start = std::chrono::steady_clock::now();
    timed_.Wait(wait);
    time_waited += std::chrono::steady_clock::now() - start;
    Mark(CallHistory::State::kDone);
  }

  // NCCL may wait for a peer even to start a call.
  Backend::Waiter Start(Backend& backend, Call call) const {
    Mark(CallHistory::State::kAwaited);
    Backend::Waiter wait = backend.Start(std::move(call));
    Mark(CallHistory::State::kStarted);
    return wait;
  }

 private:
  void Mark(CallHistory::State state) const {
    if (history_) history_->Set(entry_, state);
  }

  TimedCall timed_;
  std::shared_ptr<CallHistory> history_;
  int64_t entry_ = 0;
};

}  // namespace

std::chrono::nanoseconds TimeWaitedForPeers() { return time_waited; }

at::Tensor Work::Wait() {
  try {
    if (finish_) result_ = std::exchange(finish_, nullptr)();
  } catch (...) {
    failure_ = std::current_exception();
  }
  if (failure_) std::rethrow_exception(failure_);
  return result_;
}

// A call for the backend, if one is needed, and how to make the result once it is done.
struct Group::Plan {
  std::optional<Call> call;
  std::function<at::Tensor()> finish;

  static Plan Done(const at::Tensor& result) {
    return {std::nullopt, [result] { return result; }};
  }
};

Group::Group() : membership_(std::make_shared<Membership>()) {}

Group::Group(Membership membership, std::shared_ptr<Backend> backend)
    : membership_(std::make_shared<Membership>(std::move(membership))),
      backend_(std::move(backend)) {
  TORCH_CHECK(rank() >= 0 && rank() < size(), "Group ", name(), " has no member ", rank());
  TORCH_CHECK(backend_ || size() == 1, "Group ", name(), " needs a backend");
}

at::Tensor Group::LocalSlice(const at::Tensor& whole, int64_t dim) const {
  const Range range = LocalRange(whole.size(dim));
  return whole.narrow(dim, range.begin, range.size());
}

void Group::AllReduce(const at::Tensor& tensor, ReduceOp op) const {
  Run(PlanInPlace({.kind = Call::Kind::kAllReduce, .op = op}, tensor));
}

Work Group::StartAllReduce(const at::Tensor& tensor, ReduceOp op) const {
  return Start(PlanInPlace({.kind = Call::Kind::kAllReduce, .op = op}, tensor));
}

at::Tensor Group::AllGather(const at::Tensor& local, int64_t dim, int64_t size) const {
  return Run(PlanAllGather(local, dim, size));
}

Work Group::StartAllGather(const at::Tensor& local, int64_t dim, int64_t size) const {
  return Start(PlanAllGather(local, dim, size));
}

Work Group::StartAllGatherInPlace(const at::Tensor& whole) const {
  TORCH_CHECK(whole.is_contiguous(), "An all-gather in place needs a contiguous tensor");
  return Start(
      PlanInPlace({.kind = Call::Kind::kAllGather,
                   .input = Flat(LocalSlice(whole, 0)),
                   .output_blocks = Blocks(whole.sizes(), 0, SplitSizes(whole.size(0), size()))},
                  whole));
}

at::Tensor Group::ReduceScatter(const at::Tensor& whole, int64_t dim,
                                std::optional<at::ScalarType> dtype) const {
  return Run(PlanReduceScatter(whole, dim, dtype));
}

Work Group::StartReduceScatter(const at::Tensor& whole, int64_t dim,
                               std::optional<at::ScalarType> dtype) const {
  return Start(PlanReduceScatter(whole, dim, dtype));
}

at::Tensor Group::AllToAll(const at::Tensor& input, at::IntArrayRef send_rows,
                           at::IntArrayRef receive_rows) const {
  return Run(PlanAllToAll(input, send_rows, receive_rows));
}

Work Group::StartAllToAll(const at::Tensor& input, at::IntArrayRef send_rows,
                          at::IntArrayRef receive_rows) const {
  return Start(PlanAllToAll(input, send_rows, receive_rows));
}

void Group::Broadcast(const at::Tensor& tensor, int root) const {
  Run(PlanBroadcast(tensor, root));
}

Work Group::StartBroadcast(const at::Tensor& tensor, int root) const {
  return Start(PlanBroadcast(tensor, root));
}

void Group::Exchange(std::vector<Message> sends, std::vector<Message> receives) const {
  Run(PlanExchange(std::move(sends), std::move(receives)));
}

Work Group::StartExchange(std::vector<Message> sends, std::vector<Message> receives) const {
  return Start(PlanExchange(std::move(sends), std::move(receives)));
}

void Group::Barrier() const { Run(PlanBarrier()); }

Work Group::StartBarrier() const { return Start(PlanBarrier()); }

std::vector<at::Tensor> Group::SharedBuffers(int64_t bytes) const {
  return backend_ ? backend_->SharedBuffers(bytes) : std::vector<at::Tensor>();
}

Group::Plan Group::PlanBarrier() const {
  Plan plan = Plan::Done({});
  if (backend_) plan.call = {.kind = Call::Kind::kBarrier};
  return plan;
}

Group::Plan Group::PlanInPlace(Call call, const at::Tensor& tensor) const {
  if (!backend_) return Plan::Done(tensor);
  auto [flat, finish] = Writable(tensor);
  call.output = std::move(flat);
  call.shape.emplace(tensor.sizes());
  return {std::move(call), std::move(finish)};
}

Group::Plan Group::PlanBroadcast(const at::Tensor& tensor, int root) const {
  TORCH_CHECK(root >= 0 && root < size(), "Broadcast from member ", root, ", but group ", name(),
              " has members 0 to ", size() - 1);
  Plan plan = PlanInPlace({.kind = Call::Kind::kBroadcast, .root = root}, tensor);
  if (root == rank()) plan.finish = Plan::Done(tensor).finish;  // It may be an expanded view.
  return plan;
}

void Group::CheckSlice(const at::Tensor& local, int64_t dim, int64_t size) const {
  TORCH_CHECK(size >= 0 && local.size(dim) == LocalRange(size).size(), "Member ", rank(),
              " of group ", name(), " should hold ", LocalRange(size).size(), " of the ", size,
              " indices of dim ", dim, ", but its shape is ", local.sizes());
}

Group::Plan Group::PlanAllGather(const at::Tensor& local, int64_t dim, int64_t size) const {
  dim = WrapDim(dim, local);
  CheckSlice(local, dim, size);
  if (!backend_) return Plan::Done(local.detach());

  const std::vector<int64_t> shape = Resized(local.sizes(), dim, size);
  const std::vector<int64_t> lengths = SplitSizes(size, this->size());
  const std::vector<int64_t> blocks = Blocks(shape, dim, lengths);
  const at::Tensor output = at::empty({c10::sum_integers(blocks)}, local.options());
  auto join = [=] {
    if (IsOutermost(shape, dim)) return output.view(shape);
    std::vector<at::Tensor> slices = output.split_with_sizes(blocks);
    for (size_t i = 0; i < slices.size(); ++i) {
      slices[i] = slices[i].view(Resized(shape, dim, lengths[i]));
    }
    return at::cat(slices, dim);
  };
  return {Call{.kind = Call::Kind::kAllGather,
               .input = Flat(local),
               .output = output,
               .output_blocks = blocks,
               .shape = at::DimVector(shape)},
          std::move(join)};
}

Group::Plan Group::PlanReduceScatter(const at::Tensor& whole, int64_t dim,
                                     std::optional<at::ScalarType> dtype) const {
  dim = WrapDim(dim, whole);
  const at::ScalarType type = dtype.value_or(whole.scalar_type());
  TORCH_CHECK(type == whole.scalar_type() || (whole.is_floating_point() &&
                                              at::promoteTypes(whole.scalar_type(), type) == type),
              "A reduce-scatter cannot widen ", whole.scalar_type(), " to ", type);
  if (!backend_) return Plan::Done(whole.detach().to(type));

  const std::vector<int64_t> lengths = SplitSizes(whole.size(dim), size());
  const std::vector<int64_t> blocks = Blocks(whole.sizes(), dim, lengths);
  at::Tensor input;
  if (IsOutermost(whole.sizes(), dim)) {
    input = Flat(whole);
  } else {
    input = at::empty({whole.numel()}, whole.options());
    const std::vector<at::Tensor> slices = whole.detach().split_with_sizes(lengths, dim);
    const std::vector<at::Tensor> targets = input.split_with_sizes(blocks);
    for (int i = 0; i < size(); ++i) targets[i].view(slices[i].sizes()).copy_(slices[i]);
  }
  const at::Tensor result =
      at::empty(Resized(whole.sizes(), dim, lengths[rank()]), whole.options().dtype(type));
  return {Call{.kind = Call::Kind::kReduceScatter,
               .input = input,
               .output = Flat(result),
               .input_blocks = blocks,
               .shape = at::DimVector(whole.sizes())},
          Plan::Done(result).finish};
}

Group::Plan Group::PlanAllToAll(const at::Tensor& input, at::IntArrayRef send_rows,
                                at::IntArrayRef receive_rows) const {
  for (const at::IntArrayRef rows : {send_rows, receive_rows}) {
    TORCH_CHECK(std::ssize(rows) == size() && std::ranges::min(rows) >= 0,
                "An all-to-all on group ", name(), " needs ", size(),
                " sizes of 0 or more, but got ", rows);
  }
  TORCH_CHECK(c10::sum_integers(send_rows) == input.size(0), "An all-to-all cannot split ",
              input.size(0), " rows into ", send_rows);
  TORCH_CHECK(send_rows[rank()] == receive_rows[rank()], "In an all-to-all, member ", rank(),
              " sends itself ", send_rows[rank()], " rows but expects ", receive_rows[rank()]);
  if (!backend_) return Plan::Done(input.detach());

  const at::Tensor result =
      at::empty(Resized(input.sizes(), 0, c10::sum_integers(receive_rows)), input.options());
  return {Call{.kind = Call::Kind::kAllToAll,
               .input = Flat(input),
               .output = Flat(result),
               .input_blocks = Blocks(input.sizes(), 0, send_rows),
               .output_blocks = Blocks(input.sizes(), 0, receive_rows),
               .shape = at::DimVector(input.sizes())},
          Plan::Done(result).finish};
}

Group::Plan Group::PlanExchange(std::vector<Message> sends, std::vector<Message> receives) const {
  const auto check_peer = [this](int peer) {
    TORCH_CHECK(peer >= 0 && peer < size() && peer != rank(), "Member ", rank(), " of the ", size(),
                " in group ", name(), " has no peer ", peer);
  };
  for (auto& [tensor, peer] : sends) {
    check_peer(peer);
    tensor = Flat(tensor);
  }
  std::vector<std::function<at::Tensor()>> finishes(receives.size());
  for (size_t i = 0; i < receives.size(); ++i) {
    check_peer(receives[i].peer);
    std::tie(receives[i].tensor, finishes[i]) = Writable(receives[i].tensor);
  }
  if (!backend_) return Plan::Done({});
  auto finish_all = [finishes] {
    at::Tensor last;
    for (const auto& finish : finishes) last = finish();
    return last;
  };
  return {Call{.kind = Call::Kind::kExchange,
               .sends = std::move(sends),
               .receives = std::move(receives)},
          std::move(finish_all)};
}

at::Tensor Group::Run(Plan plan) const {
  if (plan.call) {
    Tracked(*plan.call, membership_, *backend_).Wait([&] { backend_->Run(*std::move(plan.call)); });
  }
  return plan.finish();
}

Work Group::Start(Plan plan) const {
  if (!plan.call) return Work(std::move(plan.finish));

  const Tracked tracked(*plan.call, membership_, *backend_);
  return Work([tracked, wait = tracked.Start(*backend_, *std::move(plan.call)),
               finish = std::move(plan.finish)] {
    tracked.Wait(wait);
    return finish();
  });
}

}  // namespace tessera
