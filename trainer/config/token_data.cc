#include "trainer/config/token_data.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/data/built_in_text.h"
#include "trainer/data/mixture.h"
#include "trainer/data/open_files.h"
#include "trainer/data/token_source.h"
#include "trainer/large_file.h"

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
    if (source.has_weight() && !(std::isfinite(source.weight()) && source.weight() > 0)) {
      return BadInput("sources.weight is ", source.weight(), ", but must be a number above 0.");
    }
  }
  return absl::OkStatus();
}

// A pattern such as "*.txt" easily takes in the held-out file too.
std::string RemarkOnLeaks(const std::vector<TokenFile>& held_out, const config::Data& data) {
  const auto identity = [](const std::string& name) {
    return InputFile::Open(name).value_or(InputFile()).identity();
  };
  std::set<decltype(identity(""))> trained;
  for (const config::Source& source : TrainingSources(data)) {
    for (const std::string& name : FindTokenFiles({source.files().begin(), source.files().end()})
                                       .value_or(std::vector<std::string>())) {
      trained.insert(identity(name));
    }
  }
  for (const TokenFile& file : held_out) {
    if (trained.contains(identity(file.name()))) {
      return absl::StrCat("WARNING: ", file.name(), " is in data.",
                          data.files().empty() ? "sources" : "files", " too");
    }
  }
  return "";
}

absl::StatusOr<std::vector<TokenFile>> Open(const config::Source& source, const config::Data& data,
                                            const SourceRequest& request) {
  TokenFileOptions options{.vocab_size = request.vocab_size,
                           .has_tokenizer = request.has_tokenizer};
  if (source.has_token_dtype() || data.has_token_dtype()) {
    options.width = 1 << ((source.has_token_dtype() ? source.token_dtype() : data.token_dtype()) -
                          config::UINT8);
  }
  return OpenTokenFiles({source.files().begin(), source.files().end()}, options);
}

Registry::SourceOrError OpenAll(const std::vector<config::Source>& sources,
                                const config::Data& data, const SourceRequest& request,
                                TokenSourceOptions options) {
  std::vector<WeightedSource> mixed;
  std::vector<TokenFile> files;
  for (const config::Source& source : sources) {
    TESSERA_ASSIGN_OR_RETURN(std::vector<TokenFile> more, Open(source, data, request));
    std::ranges::move(more, std::back_inserter(files));
    if (!source.has_weight() && &source != &sources.back()) continue;
    if (request.validation) options.remark = RemarkOnLeaks(files, data);
    TESSERA_ASSIGN_OR_RETURN(auto made, MakeTokenSource(std::exchange(files, {}), options));
    mixed.push_back({std::move(made), source.has_weight() ? source.weight() : 1});
    if (options.shuffle_seed)
      *options.shuffle_seed += uint64_t{1} << 32;  // Each has its own order.
  }
  return Mix(std::move(mixed));
}

}  // namespace

Registry::SourceOrError TokensFrom(const config::Data& data, const SourceRequest& request) {
  if (data.truncate() && !data.pack())
    return BadInput("data.truncate is true, but only applies with data.pack.");
  if (!request.validation) TESSERA_RETURN_IF_ERROR(CheckSources(data));
  TokenSourceOptions options{.sequence_length = data.sequence_length(),
                             .vocab_size = request.vocab_size,
                             .pack = data.pack(),
                             .truncate = data.truncate()};
  if (data.shuffle() && !request.validation) options.shuffle_seed = request.seed;

  std::vector<config::Source> sources = TrainingSources(data);
  if (request.validation && !data.validation_files().empty()) {
    sources = {SourceOf(data.validation_files())};
  } else if (sources.empty()) {
    if (request.has_tokenizer) {
      return BadInput(request.validation ? "data.validation_files" : "data.files",
                      " is empty, and the built-in text", kNeedsTokens);
    }
    return MakeTokenSource({BuiltInText(/*held_out=*/request.validation)}, options);
  } else if (request.validation) {
    return nullptr;
  }
  Registry::SourceOrError source = OpenAll(sources, data, request, options);
  if (source.ok()) return source;
  const char* const training_field = data.files().empty() ? "data.sources: " : "data.files: ";
  return BadInput(request.validation ? "data.validation_files: " : training_field,
                  source.status().message());
}

}  // namespace tessera
