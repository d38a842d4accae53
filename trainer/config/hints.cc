#include "trainer/config/hints.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tessera {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best =
          std::min({diagonal + (letter == b[j - 1] ? 0 : 1), row[j] + 1, row[j - 1] + 1});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

void AddFields(const Descriptor& message, const std::string& prefix, Schema& schema) {
  for (int i = 0; i < message.field_count(); ++i) {
    const FieldDescriptor& field = *message.field(i);
    const std::string path = absl::StrCat(prefix, field.name());
    schema[path] = &field;
    const Descriptor* const inner = field.message_type();
    if (inner != nullptr && inner->file() == message.file()) AddFields(*inner, path + ".", schema);
  }
}

// Splits "a.b.c" into "a.b." and "c".
std::pair<std::string, std::string> SplitLast(const std::string& path) {
  const size_t cut = path.rfind('.') + 1;
  return {path.substr(0, cut), path.substr(cut)};
}

}  // namespace

std::optional<std::string> NearMiss(std::string_view word,
                                    const std::vector<std::string>& candidates) {
  const std::string lower = absl::AsciiStrToLower(word);
  std::optional<std::pair<size_t, std::string>> best;
  for (const std::string& candidate : candidates) {
    const size_t distance = EditDistance(lower, candidate);
    const bool overlaps =
        std::min(lower.size(), candidate.size()) >= 3 &&
        (absl::StrContains(candidate, lower) || absl::StrContains(lower, candidate));
    const bool near = overlaps || distance <= std::max<size_t>(1, (candidate.size() + 1) / 3);
    if (near && (!best || distance < best->first)) best = {distance, candidate};
  }
  return best ? std::optional(best->second) : std::nullopt;
}

Schema ListFields(const Descriptor& root) {
  Schema schema;
  AddFields(root, "", schema);
  return schema;
}

std::string HintForUnknownField(const Schema& schema, const std::string& path) {
  const auto [parent, name] = SplitLast(path);
  std::vector<std::string> siblings;
  std::vector<std::string> elsewhere;
  for (const auto& [other, field] : schema) {
    if (SplitLast(other).first == parent) siblings.emplace_back(field->name());
    if (field->name() == name) elsewhere.push_back(other);
  }
  if (!elsewhere.empty()) {
    return absl::StrCat("Did you mean ", absl::StrJoin(elsewhere, " or "), "?");
  }
  if (const auto near = NearMiss(name, siblings)) {
    return absl::StrCat("Did you mean ", parent, *near, "?");
  }
  return absl::StrCat("The fields here are ", absl::StrJoin(siblings, ", "), ".");
}

std::string HintForValue(const FieldDescriptor& field) {
  const auto example = [&](std::string_view value) {
    return absl::StrCat("Write it as in: ", field.name(), value);
  };
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_ENUM: {
      std::vector<std::string_view> names(field.enum_type()->value_count());
      for (int i = 0; i < std::ssize(names); ++i) names[i] = field.enum_type()->value(i)->name();
      return absl::StrCat("Use one of ", absl::StrJoin(names, ", "), ", with no quotes.");
    }
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return example(" { ... }");
    case FieldDescriptor::CPPTYPE_STRING:
      return example(": \"text\"");
    case FieldDescriptor::CPPTYPE_BOOL:
      return example(": true");
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return example(": 0.5");
    default:
      return example(": 16");
  }
}

}  // namespace tessera
