// "Did you mean" hints for errors in a config or on the command line.
#pragma once

#include <google/protobuf/descriptor.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// The candidate that `word` is most likely a misspelling or a shortening of, if any is near.
std::optional<std::string> NearMiss(std::string_view word,
                                    const std::vector<std::string>& candidates);

// Every field under a message, by its path.
using Schema = std::map<std::string, const google::protobuf::FieldDescriptor*>;
Schema ListFields(const google::protobuf::Descriptor& root);

// For a path that is not in the schema, suggests the field that was probably meant, or else lists
// the fields that are valid there.
std::string HintForUnknownField(const Schema& schema, const std::string& path);

// Returns a sentence that shows how to write the field's value.
std::string HintForValue(const google::protobuf::FieldDescriptor& field);

}  // namespace tessera
