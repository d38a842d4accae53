#include "autograd/ring_attention.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <ranges>
#include <utility>

#include "autograd/differentiable.h"
#include "autograd/ops/block_attention.h"

namespace tessera {
namespace {

// A dense rectangle of the logits, in which every query sees a key.
struct Rectangle {
  Range samples;
  Range queries;
  Range keys;
  int64_t window = 0;  // As for ops::AttendBlock.
};

// What one rank computes at one step. The ranges are of the whole sequence.
struct RingTask {
  bool is_for_own_queries = false;  // Otherwise it is for the rank's own keys.
  Range queries;
  Range keys;
  std::vector<Rectangle> rectangles;
};

// Divides the logits off the diagonal among the ranks and steps. All ranks reach the same result.
struct RingPlan {
  int size() const { return static_cast<int>(parts.size()); }

  RingTask TaskOf(int rank, int step) const {
    const int peer = (rank + size() - step) % size();
    const Range queries = parts[std::max(rank, peer)];
    const Range keys = parts[std::min(rank, peer)];
    RingTask task{rank > peer};
    const int64_t count = positions.defined() ? 1 : samples;
    for (int64_t sample = 0; sample < samples && queries.size() > 0; sample += count) {
      auto [seeing, seen] = Visible(sample, queries, keys);
      // At the last step of an even ring, two ranks have the same block.
      if (2 * step == size()) {
        (rank > peer ? seeing.begin : seeing.end) = seeing.begin + seeing.size() / 2;
      }
      if (seeing.size() <= 0 || seen.size() <= 0) continue;
      seen.begin = std::max(seen.begin, seeing.begin - window + 1);
      // The queries that see all of these keys, and then those that the window cuts off.
      const int64_t cut = std::min(seeing.end, seen.begin + window);
      Add({{sample, sample + count}, {seeing.begin, cut}, seen}, task);
      Add({{sample, sample + count}, {cut, seeing.end}, seen, seen.end - seeing.end + window},
          task);
    }
    return task;
  }

  // The queries that see any of the earlier `keys`, and the keys that they can see. Only the
  // document that `queries` begin in reaches back so far.
  std::pair<Range, Range> Visible(int64_t sample, Range queries, Range keys) const {
    if (positions.defined()) {
      const int64_t* const row = positions.data_ptr<int64_t>() + sample * positions.size(1);
      const int64_t first = queries.begin;
      keys.begin = std::max(keys.begin, first - row[first]);
      const auto tokens = std::views::iota(first, queries.end);
      queries.end = first + (std::ranges::partition_point(
                                 tokens, [&](int64_t i) { return row[i] > i - first; }) -
                             tokens.begin());
    }
    queries.end = std::clamp(keys.end + window - 1, queries.begin, queries.end);
    return {queries, keys};
  }

  static void Add(const Rectangle& rectangle, RingTask& task) {
    if (rectangle.queries.size() == 0) return;
    const auto hull = [&](Range all, Range more) {
      return task.rectangles.empty()
                 ? more
                 : Range{std::min(all.begin, more.begin), std::max(all.end, more.end)};
    };
    task.queries = hull(task.queries, rectangle.queries);
    task.keys = hull(task.keys, rectangle.keys);
    task.rectangles.push_back(rectangle);
  }

  std::vector<Range> parts;
  int64_t samples;
  int64_t window;
  at::Tensor positions;
};

// Tensors [batch, sequence, heads, ...] that go with the queries, and those that go with the keys.
struct Sides {
  Tensors& Of(bool queries) { return queries ? of_queries : of_keys; }
  const Tensors& Of(bool queries) const { return queries ? of_queries : of_keys; }

  Sides Sliced(int64_t dim, Range queries, Range keys) const {
    Sides part = *this;
    for (at::Tensor& x : part.of_queries) x = x.slice(dim, queries.begin, queries.end);
    for (at::Tensor& x : part.of_keys) x = x.slice(dim, keys.begin, keys.end);
    return part;
  }

  Tensors of_queries;
  Tensors of_keys;
};

Range RelativeTo(Range range, Range outer) {
  return {range.begin - outer.begin, range.end - outer.begin};
}

// Takes the rank's steps, for forward or for backward.
class RingPass {
 public:
  struct Work {
    // Adds a block's contribution to its slices of the totals.
    std::function<void(const Sides& inputs, const ops::BlockMask&, const Sides& totals)> compute;
    // Returns totals to which nothing has been added, for the queries or the keys of `like`.
    std::function<Tensors(bool queries, const at::Tensor& like)> start;
    std::function<void(const Tensors& totals, const Tensors& more)> combine;
  };

  RingPass(const Group& ring, const RingPlan& plan, const ops::Visibility& own, Sides inputs,
           Work work)
      : ring_(ring),
        plan_(plan),
        own_(own),
        inputs_(std::move(inputs)),
        work_(std::move(work)),
        totals_{work_.start(true, inputs_.of_queries[0]), work_.start(false, inputs_.of_keys[0])} {}

  Sides Run() {
    // A short ring takes each step in slices of the heads, so that its transfers are small enough
    // to hide as well.
    constexpr int64_t kMinTurns = 4;
    const int64_t steps = ring_.size() / 2;
    const int64_t slices = std::min(inputs_.of_keys[0].size(2), CeilDiv(kMinTurns, steps));
    std::deque<Step> fetched;
    int64_t next = 0;
    const auto fetch = [&] {
      if (next == steps * slices) return;
      fetched.push_back(Fetch(static_cast<int>(1 + next / slices), HeadsOf(slices, next % slices)));
      ++next;
    };
    fetch();
    fetch();
    ComputeOwn(HeadsOf(2, 0));
    // The results of a turn are collected two turns later, since they wait for the link.
    std::deque<Step> returning;
    for (; !fetched.empty(); fetched.pop_front()) {
      fetch();  // Ahead of this turn's results on the link, as those are needed later.
      Compute(fetched.front());
      returning.push_back(std::move(fetched.front()));
      if (returning.size() < 3) continue;
      Collect(returning.front());
      returning.pop_front();
    }
    ComputeOwn(HeadsOf(2, 1));
    for (Step& step : returning) Collect(step);
    return totals_;
  }

 private:
  // At a step, this rank does a task with the data of the rank `before` it, and lends its own data
  // to the task of the rank `after` it.
  struct Step {
    int before = 0;
    int after = 0;
    RingTask own;
    RingTask lent;
    Sides inputs;  // The rank's own, for this step's heads.
    Sides totals;
    Tensors received;  // The inputs of `own`, and later the results of `lent`.
    tessera::Work transfer;
  };

  // One of `count` slices of the query heads, with their KV heads.
  std::pair<Range, Range> HeadsOf(int64_t count, int64_t slice) const {
    const int64_t heads = inputs_.of_queries[0].size(2);
    const int64_t kv_heads = inputs_.of_keys[0].size(2);
    if (kv_heads == 1) return {SplitRange(heads, count, slice), {0, 1}};
    const Range keys{kv_heads * slice / count, kv_heads * (slice + 1) / count};
    return {{keys.begin * heads / kv_heads, keys.end * heads / kv_heads}, keys};
  }

  // This rank's slices of `all` for the queries or the keys of `task`.
  Tensors OwnSide(const Sides& all, const RingTask& task, bool queries) const {
    if (task.rectangles.empty()) return {};
    const Range range = RelativeTo(queries ? task.queries : task.keys, plan_.parts[ring_.rank()]);
    return all.Sliced(1, range, range).Of(queries);
  }

  void Exchange(Step& step, const Tensors& sent, int to, int from) const {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const at::Tensor& x : sent) sends.push_back({x, to});
    for (const at::Tensor& x : step.received) receives.push_back({x, from});
    step.transfer =
        sends.empty() && receives.empty() ? tessera::Work() : ring_.StartExchange(sends, receives);
  }

  Step Fetch(int number, const std::pair<Range, Range>& heads) const {
    const int size = ring_.size();
    Step step{(ring_.rank() + size - number) % size, (ring_.rank() + number) % size,
              plan_.TaskOf(ring_.rank(), number)};
    step.lent = plan_.TaskOf(step.after, number);
    step.inputs = inputs_.Sliced(2, heads.first, heads.second);
    step.totals = totals_.Sliced(2, heads.first, heads.second);
    const RingTask& own = step.own;
    for (const at::Tensor& like : step.inputs.Of(!own.is_for_own_queries)) {
      if (own.rectangles.empty()) break;
      const int64_t length = (own.is_for_own_queries ? own.keys : own.queries).size();
      step.received.push_back(at::empty(Resized(like.sizes(), 1, length), like.options()));
    }
    Exchange(step, OwnSide(step.inputs, step.lent, !step.lent.is_for_own_queries), step.after,
             step.before);
    return step;
  }

  void Compute(Step& step) const {
    step.transfer.Wait();
    const RingTask& task = step.own;
    const bool mine = task.is_for_own_queries;
    Sides inputs;
    Sides totals;
    inputs.Of(mine) = OwnSide(step.inputs, task, mine);
    inputs.Of(!mine) = std::exchange(step.received, {});
    totals.Of(mine) = OwnSide(step.totals, task, mine);
    if (!task.rectangles.empty()) totals.Of(!mine) = work_.start(!mine, inputs.Of(!mine)[0]);
    for (const Rectangle& each : task.rectangles) {
      const auto slices = [&](const Sides& all) {
        return all.Sliced(0, each.samples, each.samples)
            .Sliced(1, RelativeTo(each.queries, task.queries), RelativeTo(each.keys, task.keys));
      };
      work_.compute(slices(inputs),
                    {.is_causal = false,
                     .window = each.window,
                     .has_usual_shape = !plan_.positions.defined()},
                    slices(totals));
    }
    for (at::Tensor& x : totals.Of(!mine)) x = x.to(DtypeToSend(x));
    for (const at::Tensor& x : OwnSide(step.totals, step.lent, !step.lent.is_for_own_queries)) {
      step.received.push_back(at::empty(x.sizes(), x.options().dtype(DtypeToSend(x))));
    }
    Exchange(step, totals.Of(!mine), step.before, step.after);
  }

  // Only the log-sum-exp, which has no dim of features, needs its precision.
  at::ScalarType DtypeToSend(const at::Tensor& total) const {
    return (total.dim() == 3 ? total : inputs_.of_queries[0]).scalar_type();
  }

  void Collect(Step& step) const {
    step.transfer.Wait();
    if (step.received.empty()) return;
    work_.combine(OwnSide(step.totals, step.lent, !step.lent.is_for_own_queries), step.received);
  }

  // The block on the diagonal.
  void ComputeOwn(const std::pair<Range, Range>& heads) const {
    const auto [queries, keys] = heads;
    if (queries.size() == 0 || inputs_.of_queries[0].numel() == 0) return;
    work_.compute(inputs_.Sliced(2, queries, keys), {own_}, totals_.Sliced(2, queries, keys));
  }

  const Group& ring_;
  const RingPlan& plan_;
  const ops::Visibility& own_;
  Sides inputs_;
  Work work_;
  Sides totals_;
};

// A log-sum-exp of no keys. It is finite, so that two of them merge.
constexpr double kNoKeys = -1e30;

// Both have an output and its log-sum-exp, for the same queries and different keys.
void Merge(const Tensors& totals, const Tensors& more) {
  const at::Tensor share = (more[1] - totals[1]).sigmoid_().unsqueeze(3);
  totals[0].mul_(1 - share).addcmul_(more[0], share);
  totals[1].copy_(at::logaddexp(totals[1], more[1]));
}

void AddEach(const Tensors& totals, const Tensors& more) {
  for (size_t i = 0; i < totals.size(); ++i) totals[i].add_(more[i]);
}

at::Tensor WideZeros(const at::Tensor& like) {
  return at::zeros(like.sizes(), like.options().dtype(at::toOpMathType(like.scalar_type())));
}

// `in.saved` has the query, key, value, sinks, output and log-sum-exp. `blocks` has the backward of
// each block, in the order of a pass.
Tensors RingBackward(const Backward& in, const Group& ring, const RingPlan& plan,
                     const std::vector<ops::BlockBackward>& blocks) {
  const Tensors& x = in.saved;
  auto next = blocks.begin();
  const auto compute = [&](const Sides& inputs, const ops::BlockMask&, const Sides& totals) {
    const auto& [q, kv] = inputs;
    AddEach(Joined(totals.of_queries, totals.of_keys),
            (*next++)({q[0], kv[0], kv[1]}, {q[1], q[2]}, q[3]));
  };
  const auto start = [](bool queries, const at::Tensor& like) {
    return queries ? Tensors{WideZeros(like)} : Tensors{WideZeros(like), WideZeros(like)};
  };
  const ops::Visibility unused;
  const Sides totals = RingPass(ring, plan, unused, {{x[0], x[4], x[5], in.grads[0]}, {x[1], x[2]}},
                                {compute, start, AddEach})
                           .Run();
  Tensors gradients = Joined(Joined(totals.of_queries, totals.of_keys), Tensors(1));
  if (in.wanted[3]) {
    const at::Tensor dots = (in.grads[0] * x[4]).sum(3, /*keepdim=*/false, x[5].scalar_type());
    gradients[3] = -((x[3] - x[5]).exp() * dots).sum(0).sum(0);
  }
  return gradients;
}

}  // namespace

std::vector<Range> ContextGroups::RingParts(int64_t length) const {
  const int64_t each = all_to_all.size();
  const auto slice = [&](int64_t member) { return SplitRange(length, ring.size() * each, member); };
  std::vector<Range> parts(ring.size());
  for (int i = 0; i < ring.size(); ++i) {
    parts[i] = {slice(i * each).begin, slice((i + 1) * each - 1).end};
  }
  return parts;
}

ops::Visibility RingVisibility(const ops::Documents& documents, Range own, int64_t window,
                               const at::Tensor& like, int64_t head_dim, Kernels kernels) {
  ops::Documents inside;
  at::Tensor positions;
  if (documents.positions.defined()) {
    positions = documents.positions.to(at::kLong).contiguous();
    const at::Tensor before = at::constant_pad_nd(positions, {1, -1}, -1);
    TORCH_CHECK(
        positions.numel() == 0 || (positions.eq(0) | positions.eq(before + 1)).all().item<bool>(),
        "Ring attention needs each document's positions to count up from 0");
    inside.positions = positions.slice(1, own.begin, own.end).minimum(at::arange(own.size()));
  }
  if (documents.is_padding.defined()) {
    inside.is_padding = documents.is_padding.slice(1, own.begin, own.end);
  }
  ops::Visibility visibility =
      ops::Visibility::Of(inside, own.size(), window, like, head_dim, kernels);
  visibility.whole = {positions, window};
  return visibility;
}

at::Tensor RingAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const Group& ring, const std::vector<Range>& parts, Kernels kernels,
                         const ops::Visibility& visibility, const ops::AttentionOptions& options) {
  TORCH_CHECK(!options.dropout && std::ssize(parts) == ring.size() &&
                  query.size(1) == parts[ring.rank()].size() &&
                  (visibility.whole.window > 0 || !visibility.is_local()),
              "Ring attention takes this rank's part, a RingVisibility and no dropout");
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  const Tensors qkv = ops::PaddedForBlocks({query, key, value});
  const RingPlan plan{parts, query.size(0),
                      visibility.whole.window > 0 ? visibility.whole.window : parts.back().end,
                      visibility.whole.positions};
  std::vector<ops::BlockBackward> blocks;
  const auto compute = [&](const Sides& inputs, const ops::BlockMask& mask, const Sides& totals) {
    auto [result, backward] =
        ops::AttendBlock(Joined(inputs.of_queries, inputs.of_keys), mask, scale, kernels);
    Merge(totals.of_queries, {result.output, result.logsumexp});
    blocks.push_back(std::move(backward));
  };
  const auto start = [](bool queries, const at::Tensor& like) {
    if (!queries) return Tensors();
    const at::Tensor output = WideZeros(like);
    return Tensors{output, at::full(like.sizes().slice(0, 3), kNoKeys, output.options())};
  };
  Tensors totals;
  {
    const at::NoGradGuard outside_autograd;
    totals =
        RingPass(ring, plan, visibility, {{qkv[0].detach()}, {qkv[1].detach(), qkv[2].detach()}},
                 {compute, start, Merge})
            .Run()
            .of_queries;
    if (options.sinks.defined()) {
      Merge(totals, {at::zeros({}, totals[0].options()), options.sinks.to(totals[1].dtype())});
    }
    totals[0] = totals[0].to(query.dtype());
  }
  const Tensors inputs = Joined(qkv, {options.sinks});
  const at::Tensor output =
      Differentiable("RingAttention", inputs, {totals[0]}, Joined(inputs, totals),
                     [=](const Backward& in) { return RingBackward(in, ring, plan, blocks); })[0];
  return output.size(3) == value.size(3) ? output : output.narrow(3, 0, value.size(3));
}

}  // namespace tessera
