// Every field of the config is set by a shipped config or by a test.
#include <gmock/gmock.h>
#include <google/protobuf/descriptor.h>

#include <filesystem>
#include <map>
#include <regex>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "configs/config.pb.h"

namespace tessera {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

// Each name that a text sets, alone and as "block.name" with the block that is open there.
std::set<std::string> NamesSetIn(const std::string& text) {
  static const auto* const token = new std::regex(R"(#[^\n]*|//[^\n]*|(\w+)(:(?!:)| \{)|\{|\})");
  std::set<std::string> names;
  std::vector<std::string> blocks = {""};
  for (auto match = std::sregex_iterator(text.begin(), text.end(), *token);
       match != std::sregex_iterator(); ++match) {
    const std::string found = match->str();
    const std::string name = match->str(1);
    if (found[0] == '#' || found[0] == '/') continue;
    if (!name.empty()) names.insert({name, blocks.back() + "." + name});
    // Python doubles the braces in a format string.
    if (found.ends_with('{')) blocks.push_back(name.empty() ? blocks.back() : name);
    if (found == "}" && blocks.size() > 1) blocks.pop_back();
  }
  return names;
}

// The fields under `message`, each with the names of the blocks that it can be in.
void Walk(const Descriptor& message, const std::string& block,
          std::map<const FieldDescriptor*, std::set<std::string>>& fields) {
  for (int i = 0; i < message.field_count(); ++i) {
    const FieldDescriptor* const field = message.field(i);
    fields[field].insert(block);
    if (field->message_type() != nullptr && field->message_type()->file() == message.file()) {
      Walk(*field->message_type(), std::string(field->name()), fields);
    }
  }
}

// Tests build configs from pieces, so a field's block must show only if another field has its name.
std::vector<std::string> UnsetFields(const std::set<std::string>& set) {
  std::map<const FieldDescriptor*, std::set<std::string>> fields;
  Walk(*config::Config::descriptor(), "", fields);
  std::multiset<std::string_view> names;
  for (const auto& [field, blocks] : fields) names.insert(field->name());
  std::vector<std::string> unset;
  for (const auto& [field, blocks] : fields) {
    bool is_set = names.count(field->name()) == 1 && set.contains(std::string(field->name()));
    for (const std::string& block : blocks) {
      is_set |= set.contains(absl::StrCat(block, ".", field->name()));
    }
    if (!is_set) unset.emplace_back(field->full_name());
  }
  return unset;
}

TEST(SchemaTest, EveryFieldIsSetByAConfigOrATest) {
  std::set<std::string> set;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(".")) {
    const std::string extension = entry.path().extension();
    if (extension == ".textproto" || extension == ".cc" || extension == ".h" ||
        extension == ".py") {
      set.merge(NamesSetIn(ReadFileWhole(entry.path(), 1 << 20).value()));
    }
  }
  EXPECT_THAT(UnsetFields(set), testing::IsEmpty());
}

TEST(SchemaTest, ANamesakeOrACommentDoesNotCount) {
  const std::vector<std::string> unset = UnsetFields(NamesSetIn("tensor { degree: 2 } # seed: 1"));
  EXPECT_THAT(unset, testing::IsSupersetOf(
                         {"tessera.config.AxialParallel.degree", "tessera.config.Config.seed"}));
  EXPECT_THAT(unset, testing::Not(testing::Contains("tessera.config.TensorParallel.degree")));
}

}  // namespace
}  // namespace tessera
