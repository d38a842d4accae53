#include "trainer/data_parallel/backward_pass.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <utility>

namespace tessera {

BackwardPass::BackwardPass(std::shared_ptr<Units> units, PassOptions options)
    : units_(std::move(units)), options_(options) {
  options_.sync &= options.scatter;
  TORCH_CHECK(!units_->interleaves || !(options_.sync || options.average || options.skip_unused),
              "Passes that interleave take no option but `scatter`");
}

size_t BackwardPass::Record(size_t unit, bool defers) {
  TORCH_CHECK(!defers || units_->interleaves, "Only passes that interleave can defer gradients");
  for (const size_t part : units_->parts_of_unit[unit]) {
    Reducer& reducer = *units_->parts[part].reducer;
    if (!first_call_.emplace(part, calls_.size()).second) reducer.ExpectSums();
    if (!options_.scatter) reducer.ExpectMicroBatches();
    if (!defers) immediate_.insert(part);
  }
  calls_.push_back(unit);
  return calls_.size() - 1;
}

void BackwardPass::Enter(size_t call) {
  const std::shared_ptr<BackwardPass> running = units_->running.lock();
  if (running.get() != this || call_ <= call) {
    if (running) running->Complete();
    units_->running = weak_from_this();
    call_ = calls_.size();
    torch::autograd::Engine::get_default_engine().queue_callback([self = shared_from_this()] {
      if (self->units_->running.lock() == self) self->Complete();
    });
  }
  StepBackTo(call);
}

void BackwardPass::Leave() { Close(); }

void BackwardPass::StepBackTo(size_t call) {
  while (call_ > call) {
    Close();
    --call_;
    Open();
  }
}

void BackwardPass::Prefetch() {
  const size_t ahead = std::min<size_t>(units_->options.backward_prefetch, call_);
  for (size_t i = 1; i <= ahead; ++i) units_->StartGather(PartsOf(call_ - i));
}

bool BackwardPass::IsNeededSoon(size_t part) const {
  const size_t ahead = std::min<size_t>(std::max(units_->options.backward_prefetch, 1), call_);
  for (size_t i = 1; i <= ahead; ++i) {
    if (std::ranges::count(PartsOf(call_ - i), part) > 0) return true;
  }
  return false;
}

void BackwardPass::Open() {
  const std::vector<std::string>& names = units_->options.unit_names;
  if (!names.empty()) span_.emplace(names.at(calls_[call_]));
  units_->StartGather(PartsOf(call_));
  if (!units_->options.backward_prefetch_late) Prefetch();
  for (const size_t part : PartsOf(call_)) {
    units_->parts[part].bucket->Bind();
    if (Defers(part)) units_->parts[part].reducer->DeferInto(&deferred_[part]);
  }
  open_ = true;
}

void BackwardPass::Close() {
  if (!std::exchange(open_, false)) return;
  std::vector<size_t> done;
  for (const size_t part : PartsOf(call_)) {
    units_->parts[part].bucket->Unbind();
    if (!IsNeededSoon(part)) done.push_back(part);
  }
  units_->Release(done);
  if (units_->options.backward_prefetch_late) Prefetch();
  std::vector<size_t> complete;
  for (const size_t part : PartsOf(call_)) {
    units_->parts[part].reducer->DeferInto(nullptr);
    if (!Defers(part) && ScattersAfter(call_, part)) complete.push_back(part);
  }
  // A reduce-scatter from before may go on while a unit that starts none is computed.
  if (!complete.empty() || !units_->interleaves)
    units_->StartReduceScatters(complete, options_.sync);
  span_.reset();
}

bool BackwardPass::Defers(size_t part) const { return !immediate_.contains(part); }

bool BackwardPass::ScattersAfter(size_t call, size_t part) const {
  return options_.scatter && first_call_.at(part) == call &&
         units_->parts[part].bucket->IsTrainable();
}

void BackwardPass::RunDeferred() {
  const at::NoGradGuard no_grad;
  for (size_t call = calls_.size(); call-- > 0;) {
    std::vector<size_t> complete;
    for (const size_t part : PartsOf(call)) {
      if (!Defers(part)) continue;
      // Each piece of work frees its tensors when it is done.
      for (auto& work : std::exchange(deferred_[part], {})) std::exchange(work, nullptr)();
      if (ScattersAfter(call, part)) complete.push_back(part);
    }
    if (!complete.empty()) units_->StartReduceScatters(complete, /*syncs=*/false);
  }
}

void BackwardPass::Complete() {
  const at::NoGradGuard no_grad;
  units_->running.reset();
  StepBackTo(0);
  Close();
  // Under a pipeline, the last reduce-scatter overlaps the next action.
  if (!units_->interleaves) units_->FinishAllReduceScatters(options_.sync);
  if (options_.sync) units_->Deliver(std::exchange(units_->syncing, {}), options_);
}

}  // namespace tessera
