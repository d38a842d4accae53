#include "trainer/sources/sources.h"

#include <cmath>
#include <set>
#include <utility>

#include "parallel/status.h"
#include "trainer/base/large_file.h"
#include "trainer/data/mixture.h"
#include "trainer/data/open_files.h"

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

// A pattern such as "*.txt" easily takes in the held-out file too.
std::string WarnOfLeaks(const std::vector<std::string>& held_out, const config::Data& data) {
  const auto identity = [](const std::string& name) {
    return InputFile::Open(name).value_or(InputFile()).identity();
  };
  std::set<decltype(identity(""))> trained;
  for (const config::Source& source : TrainingSources(data)) {
    for (const std::string& name : FilesOf(source).value_or(std::vector<std::string>())) {
      trained.insert(identity(name));
    }
  }
  for (const std::string& name : held_out) {
    if (trained.contains(identity(name))) {
      return absl::StrCat("WARNING: ", name, " is in data.",
                          data.files().empty() ? "sources" : "files", " too");
    }
  }
  return "";
}

Registry::SourceOrError OpenAll(
    const std::vector<config::Source>& sources, const SourceRequest& request,
    const std::function<Registry::SourceOrError(const FileLists&)>& open) {
  std::vector<WeightedSource> mixed;
  FileLists part{.seed = request.seed};
  for (const config::Source& source : sources) {
    TESSERA_ASSIGN_OR_RETURN(const std::vector<std::string> names, FilesOf(source));
    part.lists.emplace_back(source).mutable_files()->Assign(names.begin(), names.end());
    if (request.validation) part.warning = WarnOfLeaks(names, *request.data);
    if (!source.has_weight() && &source != &sources.back()) continue;
    TESSERA_ASSIGN_OR_RETURN(auto made, open(part));
    mixed.push_back({std::move(made), source.has_weight() ? source.weight() : 1});
    part = {.seed = part.seed + (uint64_t{1} << 32)};
  }
  return Mix(std::move(mixed));
}

}  // namespace

Registry::SourceOrError MixSources(
    const SourceRequest& request,
    const std::function<Registry::SourceOrError(const FileLists&)>& open) {
  const config::Data& data = *request.data;
  if (!request.validation) TESSERA_RETURN_IF_ERROR(CheckSources(data));
  std::vector<config::Source> sources = TrainingSources(data);
  if (request.validation && !data.validation_files().empty()) {
    sources = {SourceOf(data.validation_files())};
  } else if (sources.empty()) {
    return open({.seed = request.seed});
  } else if (request.validation) {
    return nullptr;
  }
  if (request.shapes_only) return open({.seed = request.seed});
  Registry::SourceOrError source = OpenAll(sources, request, open);
  if (source.ok()) return source;
  const char* const training_field = data.files().empty() ? "data.sources: " : "data.files: ";
  return BadInput(request.validation ? "data.validation_files: " : training_field,
                  source.status().message());
}

}  // namespace tessera
