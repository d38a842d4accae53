// Where the current phase of a run began: at which step, and at which sample of each source. A
// run's first phase has the default values.
//
// A source is known by its content, wherever it stands in a mixture, and is remembered while a
// phase leaves it out. If its number of samples changes, as with a new sequence length, it keeps
// the share of an epoch that it has reached.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/registry.h"

namespace tessera {

struct RunPhase {
  struct Source {
    int64_t position = 0;
    int64_t size = 0;    // Its samples in an epoch, or 0 if that is unknown.
    int64_t stream = 0;  // See SourceRequest::streams.
  };

  static absl::StatusOr<RunPhase> Parse(std::string_view text, std::string_view name);
  std::string ToText() const;

  // Returns this phase with `position` and `sources` moved on to the run's position `end`. The
  // other arguments describe the parts of the phase's mixture.
  RunPhase EndedAt(int64_t end, const std::vector<std::string>& identities,
                   const std::vector<double>& weights) const;

  // Opens the training data, to be read at the run's positions.
  Registry::SourceOrError OpenData(const config::Model& model, const Registry& registry,
                                   SourceRequest request);

  // These three are for the result of OpenData. The samples are those of its parts, in any phase.
  int64_t SamplesTakenAt(int64_t now) const { return samples_taken + now - position; }
  int64_t TokensAt(int64_t now, const BatchSource& data) const {
    return tokens + (now - position) * data.tokens_per_sample();
  }
  std::string Describe(const BatchSource& data) const;

  int64_t step = 0;
  int64_t position = 0;
  int64_t tokens = 0;
  std::vector<std::string> earlier;       // The names of the phases before.
  std::map<std::string, Source> sources;  // By content.
  int64_t samples_taken = 0;              // Set by OpenData, and not stored.
};

}  // namespace tessera
