// Tells a bug from rounding error, in tensors that were computed in a low precision.
//
// How far rounding moves a gradient depends on the model, its weights and the batch, so it is
// measured, with float64 steps whose weights are randomly perturbed (jittered) by as much as one
// rounding. That baseline runs none of the code under test. Errors are summed over all steps before
// they are judged, as rounding averages out and a bug does not.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "trainer/job/comparison.h"

namespace tessera {

class RoundingErrors {
 public:
  // `roundoff` is the relative size of the jitter.
  explicit RoundingErrors(double roundoff) : roundoff_(roundoff) {}

  double roundoff() const { return roundoff_; }

  // For each step, call StartStep with its float64 result, AddJittered with any number of jittered
  // results, and then AddActual with the low-precision result.
  void StartStep(WholeTensors exact);
  void AddJittered(const WholeTensors& jittered);
  void AddActual(const WholeTensors& actual);

  // Replaces the jittered results by those that `other` has of the same steps.
  void UseJitterOf(const RoundingErrors& other);

  const WholeTensors& exact() const { return exact_; }

  // For each tensor whose error rounding does not explain, a description of that error, by name.
  std::map<std::string, std::string> FindFaults() const;

  // Counts the tensors that rounding alone moves so far that only a gross bug would show in them.
  int64_t CountUnclear() const;

 private:
  // One tensor's sums over the steps. An error's projection is its dot product with the exact
  // tensor.
  struct Sums {
    int64_t elements = 0;
    double exact_squares = 0;
    double error_squares = 0;
    double projection = 0;
    // These also sum over the jittered results, of which each step has `draws_` / `steps_`.
    double jitter_squares = 0;
    double jitter_projection_squares = 0;
  };

  struct Verdict;
  Verdict Judge(const Sums& sums, double mean_norm) const;
  double MeanNorm() const;

  double roundoff_;
  WholeTensors exact_;
  std::map<std::string, Sums> sums_;
  int64_t steps_ = 0;
  int64_t draws_ = 0;
};

}  // namespace tessera
