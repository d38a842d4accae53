#include "autograd/collectives.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/replay.h"

namespace tessera {
namespace {

using Move = std::function<at::Tensor(const at::Tensor&)>;

enum class Traffic : uint8_t { kBoth, kBackwardOnly };

// Wraps `forward` and `backward` as one autograd op. Every collective is linear, so its backward
// needs nothing but the gradient.
at::Tensor Apply(const char* name, const at::Tensor& x, const Group& group, const Move& forward,
                 Move backward, Traffic traffic = Traffic::kBoth) {
  if (group.size() == 1) {
    forward(x.detach());  // It checks the arguments.
    return x;
  }
  const auto move = [&] { return forward(x.detach()); };
  const at::Tensor y = traffic == Traffic::kBoth ? Replay::Costly(move) : move();
  return Differentiable(name, {x}, {y}, {}, [backward = std::move(backward)](const Backward& in) {
    return Tensors{backward(in.grads[0])};
  })[0];
}

at::Tensor Unchanged(const at::Tensor& x) { return x; }

Move AllReducing(const Group& group) {
  if (group.size() == 1) return Unchanged;
  return [group](const at::Tensor& x) {
    at::Tensor sum = x.clone(at::MemoryFormat::Contiguous);
    group.AllReduce(sum);
    return sum;
  };
}

// The slice is a copy, so that it does not keep the whole tensor alive.
Move Slicing(int64_t dim, const Group& group) {
  return [=](const at::Tensor& x) {
    const at::Tensor slice = group.LocalSlice(x, dim);
    return group.size() == 1 ? slice : slice.clone(at::MemoryFormat::Contiguous);
  };
}

Move Gathering(int64_t dim, int64_t size, const Group& group) {
  return [=](const at::Tensor& x) { return group.AllGather(x, dim, size); };
}

Move ReduceScattering(int64_t dim, const Group& group) {
  return [=](const at::Tensor& x) { return group.ReduceScatter(x, dim); };
}

// An all-to-all that reshards a tensor from one dim to another.
struct Transpose {
  // Starts the all-to-all and returns a function that returns its result. Unless `blocking`, the
  // transfer runs in the background until that function is called.
  std::function<at::Tensor()> Begin(const at::Tensor& x, bool blocking) const {
    Tensors sent = x.split_with_sizes(SplitSizes(x.size(to_dim), group.size()), to_dim);
    std::vector<std::vector<int64_t>> shapes(group.size(), sent[group.rank()].sizes().vec());
    std::vector<int64_t> send_sizes(group.size());
    std::vector<int64_t> receive_sizes(group.size());
    for (int i = 0; i < group.size(); ++i) {
      shapes[i][from_dim] = SplitRange(from_size, group.size(), i).size();
      receive_sizes[i] = c10::multiply_integers(shapes[i]);
      send_sizes[i] = sent[i].numel();
    }
    // Along an outermost dim, the ranks' parts already follow one another in memory.
    const auto is_outermost = [&](int64_t dim) {
      return std::ranges::all_of(x.sizes().slice(0, dim), [](int64_t size) { return size == 1; });
    };
    const bool is_packed = blocking && is_outermost(to_dim) && x.is_contiguous();
    const at::Tensor packed = is_packed ? x.view(-1) : at::empty({x.numel()}, x.options());
    const Tensors places = is_packed ? Tensors() : packed.split_with_sizes(send_sizes);
    for (size_t i = 0; i < places.size(); ++i) places[i].view(sent[i].sizes()).copy_(sent[i]);
    const at::Tensor arrived =
        blocking ? group.AllToAll(packed, send_sizes, receive_sizes) : at::Tensor();
    const auto work =
        blocking ? nullptr
                 : std::make_shared<Work>(group.StartAllToAll(packed, send_sizes, receive_sizes));
    return [=, dim = from_dim, size = from_size, is_joined = is_outermost(from_dim)] {
      const at::Tensor flat = work ? work->Wait() : arrived;
      if (is_joined) return flat.view(Resized(shapes[0], dim, size));
      Tensors parts = flat.split_with_sizes(receive_sizes);
      for (size_t i = 0; i < parts.size(); ++i) parts[i] = parts[i].view(shapes[i]);
      return at::cat(parts, dim);
    };
  }

  at::Tensor operator()(const at::Tensor& x) const { return Begin(x, /*blocking=*/true)(); }

  int64_t from_dim;
  int64_t from_size;
  int64_t to_dim;
  Group group;
};

// Returns the all-to-alls for forward and for backward, or nullopt if no data has to move.
std::optional<std::pair<Transpose, Transpose>> PlanTranspose(const at::Tensor& x, int64_t from_dim,
                                                             int64_t from_size, int64_t to_dim,
                                                             const Group& group) {
  const int64_t from = c10::maybe_wrap_dim(from_dim, x.dim(), /*wrap_scalar=*/false);
  const int64_t to = c10::maybe_wrap_dim(to_dim, x.dim(), /*wrap_scalar=*/false);
  group.CheckSlice(x, from, from_size);
  if (from == to || group.size() == 1) return std::nullopt;
  return std::pair(Transpose{from, from_size, to, group}, Transpose{to, x.size(to), from, group});
}

// Starts an all-to-all, and returns the function that waits for its result.
using Start = std::function<std::function<at::Tensor()>(const at::Tensor&)>;

// Autograd runs the newest node first. So Wait's node, which starts the gradient's all-to-all, runs
// before the nodes of the overlapped work, and the first node, which waits, runs after them.
Pending StartApplying(const at::Tensor& x, const Start& forward, const Start& backward) {
  const auto gradient = std::make_shared<std::function<at::Tensor()>>();
  const at::Tensor link = Differentiable(
      "StartAllToAll", {x}, {at::empty({0}, x.options())}, {},
      [gradient](const Backward&) { return Tensors{std::exchange(*gradient, nullptr)()}; })[0];
  const auto finish = Replay::Plays(Replay::Kind::kResult) ? nullptr : forward(x.detach());
  return Pending([=] {
    return Differentiable("WaitAllToAll", {link}, {Replay::Costly(finish)}, {},
                          [gradient, backward](const Backward& in) {
                            *gradient = backward(in.grads[0]);
                            return Tensors{at::empty({0}, in.grads[0].options())};
                          })[0];
  });
}

}  // namespace

Tensors CopyAll(const Tensors& tensors, const Group& group) {
  if (group.size() == 1 || tensors.empty()) return tensors;
  return Differentiable("CopyAll", tensors, tensors, {}, [group](const Backward& in) {
    Tensors gradients;
    for (const at::Tensor& grad : in.grads) gradients.push_back(grad.flatten());
    const at::Tensor sums = at::cat(gradients);
    group.AllReduce(sums);
    for (int64_t i = 0, next = 0; const at::Tensor& grad : in.grads) {
      gradients[i++] = sums.narrow(0, next, grad.numel()).view(grad.sizes());
      next += grad.numel();
    }
    return gradients;
  });
}

at::Tensor Copy(const at::Tensor& x, const Group& group) {
  return Apply("Copy", x, group, Unchanged, AllReducing(group), Traffic::kBackwardOnly);
}

at::Tensor Reduce(const at::Tensor& x, const Group& group) {
  return Apply("Reduce", x, group, AllReducing(group), Unchanged);
}

at::Tensor Scatter(const at::Tensor& x, int64_t dim, const Group& group) {
  return Apply("Scatter", x, group, Slicing(dim, group), Gathering(dim, x.size(dim), group),
               Traffic::kBackwardOnly);
}

at::Tensor Gather(const at::Tensor& x, int64_t dim, int64_t size, const Group& group) {
  return Apply("Gather", x, group, Gathering(dim, size, group), Slicing(dim, group));
}

at::Tensor GatherPartial(const at::Tensor& x, int64_t dim, int64_t size, const Group& group) {
  return Apply("GatherPartial", x, group, Gathering(dim, size, group),
               ReduceScattering(dim, group));
}

at::Tensor ReduceScatter(const at::Tensor& x, int64_t dim, const Group& group) {
  return Apply("ReduceScatter", x, group, ReduceScattering(dim, group),
               Gathering(dim, x.size(dim), group));
}

at::Tensor AllToAll(const at::Tensor& x, int64_t from_dim, int64_t from_size, int64_t to_dim,
                    const Group& group) {
  const auto plan = PlanTranspose(x, from_dim, from_size, to_dim, group);
  return plan ? Apply("AllToAll", x, group, plan->first, plan->second) : x;
}

at::Tensor AllToAllRows(const at::Tensor& x, const std::vector<int64_t>& send_rows,
                        const std::vector<int64_t>& receive_rows, const Group& group) {
  return Apply(
      "AllToAllRows", x, group,
      [&](const at::Tensor& rows) { return group.AllToAll(rows, send_rows, receive_rows); },
      [=](const at::Tensor& rows) { return group.AllToAll(rows, receive_rows, send_rows); });
}

at::Tensor Pending::Wait() {
  TORCH_CHECK(finish_, "This collective was waited for already");
  return std::exchange(finish_, nullptr)();
}

Pending StartAllToAll(const at::Tensor& x, int64_t from_dim, int64_t from_size, int64_t to_dim,
                      const Group& group) {
  const auto plan = PlanTranspose(x, from_dim, from_size, to_dim, group);
  if (!plan) return Pending([x] { return x; });
  const auto start = [](const Transpose& way) {
    return [way](const at::Tensor& own) { return way.Begin(own, /*blocking=*/false); };
  };
  return StartApplying(x, start(plan->first), start(plan->second));
}

Pending StartAllToAllRows(const at::Tensor& x, const std::vector<int64_t>& send_rows,
                          const std::vector<int64_t>& receive_rows, const Group& group) {
  const auto start = [&](const std::vector<int64_t>& out, const std::vector<int64_t>& in) {
    return [=](const at::Tensor& rows) {
      return std::bind_front(&Work::Wait,
                             std::make_shared<Work>(group.StartAllToAll(rows, out, in)));
    };
  };
  return StartApplying(x, start(send_rows, receive_rows), start(receive_rows, send_rows));
}

at::Tensor Broadcast(const at::Tensor& x, int root, const Group& group) {
  const auto forward = [&](const at::Tensor& own) {
    at::Tensor result = group.rank() == root ? own : at::empty(own.sizes(), own.options());
    group.Broadcast(result, root);
    return result;
  };
  return Apply("Broadcast", x, group, forward, [=](const at::Tensor& grad) {
    const at::Tensor sum = AllReducing(group)(grad);
    return group.rank() == root ? sum : sum.zero_();
  });
}

}  // namespace tessera
