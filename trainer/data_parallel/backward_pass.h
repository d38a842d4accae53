// The gathers and reductions of one pass's backward.
//
// Ranks may use different parameters, and so reach different parts of the graph. The collectives
// therefore follow the calls of the forward pass, in reverse, and autograd only says how far to go:
// it runs the newest node first, so a node made just before a call and one made just after it
// enclose the call's backward. Calls that it never reaches are wound up on the way, or when
// backward ends.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "parallel/timeline.h"
#include "trainer/data_parallel/pass_options.h"
#include "trainer/data_parallel/units.h"

namespace tessera {

class BackwardPass : public std::enable_shared_from_this<BackwardPass> {
 public:
  BackwardPass(std::shared_ptr<Units> units, PassOptions options);

  // Records a forward call of `unit`, and returns its number.
  size_t Record(size_t unit);

  // Autograd is about to go back through that call, or has just done so.
  void Enter(size_t call);
  void Leave();

 private:
  const std::vector<size_t>& PartsOf(size_t call) const {
    return units_->parts_of_unit[calls_[call]];
  }
  void StepBackTo(size_t call);
  void Prefetch();
  bool IsNeededSoon(size_t part) const;
  void Open();
  void Close();
  void MoveScatteredOn();
  void Complete();

  std::shared_ptr<Units> units_;
  PassOptions options_;
  std::vector<size_t> calls_;            // The unit of each.
  std::map<size_t, size_t> first_call_;  // By part.

  size_t call_ = 0;  // While running, the call that was opened last.
  bool open_ = false;
  std::optional<Span> span_;
  std::vector<size_t> scattering_;  // Parts.
  std::vector<size_t> syncing_;
};

}  // namespace tessera
