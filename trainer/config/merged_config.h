// A config merged from several textprotos. It remembers where each field was set, so that an error
// can name the file and line.
//
//   MergedConfig config;
//   TESSERA_RETURN_IF_ERROR(config.MergeFile("run.textproto"));
//   TESSERA_RETURN_IF_ERROR(config.MergeText("steps: 10", "--set"));
//   return config.Locate(Settings::From(config.config()).status());
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "configs/config.pb.h"

namespace tessera {

class MergedConfig {
 public:
  // Merge a text or a file over the config. `origin`, such as "--set", names the text in errors.
  // After an error, the config is unchanged.
  absl::Status MergeText(std::string_view text, const std::string& origin);
  absl::Status MergeFile(const std::string& file);

  // Fills the fields that are still unset from `base`.
  void MergeUnder(config::Config base, const std::string& origin);

  // Unsets a field, by its whole path.
  void Clear(const std::string& path);

  const config::Config& config() const { return config_; }
  // For replacing a value by one that means the same, so that its location still holds.
  config::Config& mutable_config() { return config_; }

  // Where a field was last set: "FILE:LINE", or the origin of a text. Empty if it was never set.
  std::string WhereSet(const std::string& path) const;

  // Rewrites an error for the user. Partial paths in the message, such as "llama.heads", become
  // full paths. The message is prefixed with the location of the first field in it that the user
  // set.
  absl::Status Locate(const absl::Status& status) const;

 private:
  absl::Status Merge(std::string_view raw, const std::string& origin, bool has_lines);

  config::Config config_;
  std::map<std::string, std::string> places_;
};

}  // namespace tessera
