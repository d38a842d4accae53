#include "trainer/job/run_phase.h"

#include <memory>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "parallel/status.h"
#include "trainer/data/mixture.h"

namespace tessera {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunPhase::Source, position, size, stream)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunPhase, step, position, tokens, earlier, sources)

namespace {

struct Part {
  std::string content;
  RunPhase::Source start;
};

// Looks up where the parts of a mixture start in `phase`. The Identity of token files begins with
// their number of samples, which is no part of their content.
std::vector<Part> LookUp(const RunPhase& phase, const std::vector<std::string>& identities) {
  std::vector<Part> parts;
  std::map<std::string, int> copies;
  for (const std::string& identity : identities) {
    Part part{identity, {.stream = std::ssize(parts)}};
    constexpr std::string_view kAfterSize = " samples in ";
    if (const size_t end = identity.find(kAfterSize);
        end != std::string::npos && absl::SimpleAtoi(identity.substr(0, end), &part.start.size)) {
      part.content.erase(0, end + kAfterSize.size());
    }
    if (const int copy = copies[part.content]++; copy > 0)
      absl::StrAppend(&part.content, " #", copy);
    if (const auto known = phase.sources.find(part.content); known != phase.sources.end()) {
      const auto [position, size, stream] = known->second;
      part.start.stream = stream;
      part.start.position =
          size == 0
              ? position
              : static_cast<int64_t>((absl::int128(position) * part.start.size + size - 1) / size);
    }
    parts.push_back(std::move(part));
  }
  return parts;
}

std::vector<Part> LookUp(const RunPhase& phase, const BatchSource& data) {
  std::vector<std::string> identities;
  for (const BatchSource* const part : data.Parts()) identities.push_back(part->Identity());
  return LookUp(phase, identities);
}

}  // namespace

absl::StatusOr<RunPhase> RunPhase::Parse(std::string_view text, std::string_view name) {
  TESSERA_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(text, name));
  try {
    return json.get<RunPhase>();
  } catch (const Json::exception& error) {
    return BadInput(name, " is damaged: ", error.what());
  }
}

std::string RunPhase::ToText() const { return DumpJson(Json(*this)) + "\n"; }

RunPhase RunPhase::EndedAt(int64_t end, const std::vector<std::string>& identities,
                           const std::vector<double>& weights) const {
  RunPhase ended = *this;
  ended.position = end;
  const std::vector<int64_t> shares = SharesOf(weights, end - position);
  for (size_t i = 0; auto [content, source] : LookUp(*this, identities)) {
    source.position += shares[i++];
    ended.sources[content] = source;
  }
  return ended;
}

Registry::SourceOrError RunPhase::OpenData(const config::Model& model, const Registry& registry,
                                           SourceRequest request) {
  TESSERA_ASSIGN_OR_RETURN(std::unique_ptr<BatchSource> data, registry.MakeSource(model, request));
  if (!data || data->size() < 1) return BadInput("data has no samples to train on.");
  if (earlier.empty()) return data;
  std::vector<int64_t> starts;
  bool has_moved = false;
  samples_taken = 0;
  for (const auto& [content, start] : LookUp(*this, *data)) {
    has_moved |= start.stream != std::ssize(starts);
    request.streams.push_back(start.stream);
    samples_taken += starts.emplace_back(start.position);
  }
  // A source's content is known only once it is open, and by then its order is fixed.
  if (has_moved) {
    TESSERA_ASSIGN_OR_RETURN(data, registry.MakeSource(model, request));
  }
  return Continue(std::move(data), position, std::move(starts));
}

std::string RunPhase::Describe(const BatchSource& data) const {
  std::vector<std::string> epochs;
  const std::vector<const BatchSource*> parts = data.Parts();
  for (const auto& [content, start] : LookUp(*this, data)) {
    const auto size = static_cast<double>(parts[epochs.size()]->size());
    epochs.push_back(absl::StrFormat("%.3g", static_cast<double>(start.position) / size));
  }
  return absl::StrCat("from step ", step + 1, ", when its data had been read for ",
                      absl::StrJoin(epochs, " + "), " epochs");
}

}  // namespace tessera
