// Keeps the results of costly operations from a function's first run, for its second.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <vector>

namespace tessera {

// While one lives, it serves the calling thread's Costly. Of nested ones only the innermost acts.
class Replay {
 public:
  enum class Kind : uint8_t {
    kResult,  // Of a matrix product or a collective.
    kFp8Scale,
  };

  // Records the tensors of these kinds, or plays back what another has `recorded`.
  explicit Replay(std::set<Kind> kinds, std::optional<std::vector<at::Tensor>> recorded = {});
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();

  static bool Keeps(Kind kind);
  static bool Plays(Kind kind);

  // What `compute` gives, or what it gave in the first run. It must be outside autograd.
  static at::Tensor Costly(const std::function<at::Tensor()>& compute, Kind kind = Kind::kResult);
  static std::vector<at::Tensor> Costly(size_t count,
                                        const std::function<std::vector<at::Tensor>()>& compute,
                                        Kind kind = Kind::kResult);

  bool has_played_all() const { return next_ == tape_.size(); }

  // Throws if one has been changed in place since.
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
