#include "trainer/families/data_files.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <utility>

#include "base/large_file.h"
#include "parallel/status.h"
#include "trainer/data/mixture.h"
#include "trainer/data/protein/proteins.h"
#include "trainer/data/tokens/open_files.h"

namespace tessera {
namespace {

using Patterns = google::protobuf::RepeatedPtrField<std::string>;

config::Source SourceOf(const Patterns& files) {
  config::Source source;
  *source.mutable_files() = files;
  return source;
}

std::vector<config::Source> TrainingSources(const config::Data& data) {
  if (!data.files().empty()) return {SourceOf(data.files())};
  return {data.sources().begin(), data.sources().end()};
}

absl::Status CheckSources(const config::Data& data) {
  if (!data.files().empty() && !data.sources().empty()) {
    return BadInput(
        "data.files and data.sources are both set. Move the files into a source, or empty one "
        "list, as in: files: []");
  }
  for (const config::Source& source : data.sources()) {
    if (source.files().empty()) return BadInput("data.sources has one with no files.");
    if (source.has_weight() != data.sources(0).has_weight()) {
      return BadInput("data.sources must all have a weight, or none.");
    }
    if (source.has_weight() && (!std::isfinite(source.weight()) || source.weight() <= 0)) {
      return BadInput("sources.weight is ", source.weight(), ", but must be a number above 0.");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> FilesOf(const config::Source& source) {
  return FindDataFiles({source.files().begin(), source.files().end()});
}

// Adds the alignments that the manifests among `files` list, as two manifests may list the same
// one.
std::vector<std::string> WithListed(std::vector<std::string> files, const SourceRequest& request) {
  if (request.input != Model::Input::kAlignments) return files;
  std::ranges::move(ListedAlignments(files), std::back_inserter(files));
  return files;
}

Registry::SourceOrError OpenAll(const std::vector<config::Source>& sources,
                                const SourceRequest& request, const OpenParts& open) {
  std::vector<FileLists> parts;
  for (const config::Source& source : sources) {
    if (parts.empty() || source.has_weight()) {
      const uint64_t stream =
          request.streams.empty() ? parts.size() : request.streams[parts.size()];
      parts.push_back({.seed = request.seed + (stream << 32)});
    }
    TESSERA_ASSIGN_OR_RETURN(const std::vector<std::string> names, FilesOf(source));
    parts.back().lists.emplace_back(source).mutable_files()->Assign(names.begin(), names.end());
    if (request.validation) {
      TESSERA_ASSIGN_OR_RETURN(parts.back().remark, CheckHeldOut(names, request));
    }
  }
  TESSERA_ASSIGN_OR_RETURN(Sources made, open(parts));
  std::vector<WeightedSource> mixed;
  mixed.reserve(made.size());
  for (size_t i = 0; i < made.size(); ++i) {
    mixed.push_back({std::move(made[i]), sources[i].has_weight() ? sources[i].weight() : 1});
  }
  return Mix(std::move(mixed));
}

}  // namespace

absl::StatusOr<std::string> CheckHeldOut(const std::vector<std::string>& held_out,
                                         const SourceRequest& request) {
  const config::Data& data = *request.data;
  std::set<std::pair<uint64_t, uint64_t>> trained;
  for (const std::string& name : WithListed(FindTrainingFiles(data), request)) {
    if (const auto file = InputFile::Open(name); file.ok()) trained.insert(file->identity());
  }
  for (const std::string& name : WithListed(held_out, request)) {
    const absl::StatusOr<InputFile> file = InputFile::Open(name);
    if (!file.ok() || !trained.contains(file->identity())) continue;
    if (data.validate_on_training_files() || !request.trains) return name + " is a training file";
    return BadInput(name, " is in ", data.files().empty() ? "data.sources" : "data.files",
                    " too, so its loss would not be that of held-out data. Leave it out of one "
                    "list, or set data.validate_on_training_files to true.");
  }
  return "";
}

Registry::SourceOrError MixSources(const SourceRequest& request, const OpenParts& open) {
  const config::Data& data = *request.data;
  if (!request.validation) TESSERA_RETURN_IF_ERROR(CheckSources(data));
  std::vector<config::Source> sources = TrainingSources(data);
  if (request.validation && !data.validation_files().empty()) {
    sources = {SourceOf(data.validation_files())};
  } else if (request.validation && !sources.empty()) {
    return nullptr;
  }
  if (sources.empty() || request.shapes_only) {
    TESSERA_ASSIGN_OR_RETURN(Sources built_in, open({{.seed = request.seed}}));
    return std::move(built_in.at(0));
  }
  Registry::SourceOrError source = OpenAll(sources, request, open);
  if (source.ok()) return source;
  const char* const training_field = data.files().empty() ? "data.sources: " : "data.files: ";
  return BadInput(request.validation ? "data.validation_files: " : training_field,
                  source.status().message());
}

std::vector<std::string> FindTrainingFiles(const config::Data& data) {
  std::vector<std::string> names;
  for (const config::Source& source : TrainingSources(data)) {
    std::ranges::move(FilesOf(source).value_or(std::vector<std::string>()),
                      std::back_inserter(names));
  }
  return names;
}

}  // namespace tessera
