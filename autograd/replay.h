// Selective recomputation: records the results of costly ops in a function's first run, and plays
// them back in its second run.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <vector>

namespace tessera {

// A Replay is a guard that applies to the calling thread's calls of Costly. Of nested guards only
// the innermost is active.
class Replay {
 public:
  enum class Kind : uint8_t {
    kResult,  // The result of a matmul or a collective.
    kFp8Scale,
  };

  // Records results of these kinds or, given `recorded`, plays back an earlier Replay's.
  explicit Replay(std::set<Kind> kinds, std::optional<std::vector<at::Tensor>> recorded = {});
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();

  // Keeps: whether the active Replay records or plays back this kind. Plays: whether it plays back.
  static bool Keeps(Kind kind);
  static bool Plays(Kind kind);

  // Returns the result of `compute` or, during playback, its recorded result. `compute` must be
  // outside autograd.
  static at::Tensor Costly(const std::function<at::Tensor()>& compute, Kind kind = Kind::kResult);
  static std::vector<at::Tensor> Costly(size_t count,
                                        const std::function<std::vector<at::Tensor>()>& compute,
                                        Kind kind = Kind::kResult);

  bool has_played_all() const { return next_ == tape_.size(); }

  // Returns the recorded tensors. Throws if any has since been modified in place.
  const std::vector<at::Tensor>& Recorded() const;

 private:
  std::set<Kind> kinds_;
  bool plays_;
  std::vector<at::Tensor> tape_;
  std::vector<int64_t> versions_;
  size_t next_ = 0;
  Replay* outer_;
};

}  // namespace tessera
