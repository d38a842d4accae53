// Merging, defaults and printing for any protobuf message, through reflection.
#pragma once

#include <google/protobuf/any.pb.h>
#include <google/protobuf/message.h>

#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace tessera {

// As MergeFrom, but a list replaces a list, and two Anys of one type are merged too.
void MergeOver(const google::protobuf::Message& overlay, google::protobuf::Message& base);

// Empties the list at a path such as "data.files", if there is one.
void ClearList(google::protobuf::Message& message, std::string_view path);

// Sets each unset field that declares a default to that default. It also descends into unset
// submessages, except those in a oneof.
void WriteOutDefaults(google::protobuf::Message& message);

// Returns the text of every field that is set or declares a default, keyed by a path such as
// "data.sources[0].weight".
std::map<std::string, std::string> Flatten(const google::protobuf::Message& message);

// Prints the message as a textproto.
std::string ToText(const google::protobuf::Message& message);

// Null if the Any is empty or damaged, or its type is not in this binary.
std::unique_ptr<google::protobuf::Message> Unpack(const google::protobuf::Any& any);

}  // namespace tessera
