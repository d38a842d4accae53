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

size_t BackwardPass::Record(size_t unit) {
  for (const size_t part : units_->parts_of_unit[unit]) {
    Reducer& reducer = *units_->parts[part].reducer;
    if (!first_call_.emplace(part, calls_.size()).second) reducer.ExpectSums();
    if (!options_.scatter) reducer.ExpectMicroBatches();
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
  for (const size_t part : PartsOf(call_)) units_->parts[part].bucket->Bind();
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
  FinishReduceScatters();  // Keeps only one unit's unsharded gradients in flight at a time.
  for (const size_t part : PartsOf(call_)) {
    const auto& [bucket, reducer, in_fp8] = units_->parts[part];
    if (!options_.scatter || first_call_.at(part) != call_ || !bucket->IsTrainable()) continue;
    reducer->StartScatter();
    scattering_.push_back(part);
  }
  const auto is_whole = [this](size_t part) {
    return units_->parts[part].bucket->shard().size() == 1;
  };
  if (std::ranges::all_of(scattering_, is_whole)) FinishReduceScatters();
  span_.reset();
}

void BackwardPass::FinishReduceScatters() {
  for (const size_t part : std::exchange(scattering_, {})) {
    units_->parts[part].reducer->EndScatter();
    if (!options_.sync) continue;
    units_->parts[part].reducer->StartSync();
    syncing_.push_back(part);
  }
}

void BackwardPass::Complete() {
  const at::NoGradGuard no_grad;
  units_->running.reset();
  StepBackTo(0);
  Close();
  FinishReduceScatters();
  if (options_.sync) units_->Deliver(std::exchange(syncing_, {}), options_);
}

}  // namespace tessera
