// Schedules the all-gathers and gradient reductions during the backward of one pass.
//
// Ranks may use different parameters, and so reach different parts of the autograd graph, yet all
// must issue the same collectives. The collectives therefore follow the forward pass's calls of
// units, in reverse, and autograd only signals how far to advance. Autograd runs the newest node
// first, so a node created just before a call and one created just after it bracket the call's
// backward. Calls that autograd never reaches are processed when it passes them, or when backward
// ends.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "parallel/timeline.h"
#include "trainer/data_parallel/pass_options.h"
#include "trainer/data_parallel/units.h"

namespace tessera {

class BackwardPass : public std::enable_shared_from_this<BackwardPass> {
 public:
  BackwardPass(std::shared_ptr<Units> units, PassOptions options);

  // Records a forward call of `unit`, and returns the call's index.
  size_t Record(size_t unit, bool defers);

  // Autograd calls Enter just before it runs the backward of `call`, and Leave just after.
  void Enter(size_t call);
  void Leave();

  // Computes and reduces the gradients that backward has deferred.
  void RunDeferred();

 private:
  const std::vector<size_t>& PartsOf(size_t call) const {
    return units_->parts_of_unit[calls_[call]];
  }
  void StepBackTo(size_t call);
  void Prefetch();
  bool IsNeededSoon(size_t part) const;
  void Open();
  void Close();
  bool Defers(size_t part) const;
  bool ScattersAfter(size_t call, size_t part) const;
  void Complete();

  std::shared_ptr<Units> units_;
  PassOptions options_;
  std::vector<size_t> calls_;            // The unit of each call.
  std::map<size_t, size_t> first_call_;  // For each part, the first call that used it.

  size_t call_ = 0;  // While running, the call that was opened last.
  bool open_ = false;
  std::optional<Span> span_;
  std::set<size_t> immediate_;  // The parts that any call has used without deferring.
  std::map<size_t, std::vector<std::function<void()>>> deferred_;  // By part.
};

}  // namespace tessera
