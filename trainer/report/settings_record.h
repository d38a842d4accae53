// Which settings a run has trained with, and from which step.
//
// settings/from-step-N.textproto is the whole config from step N until the next such file.
// config.textproto is a copy of the newest, unless the user has put or edited a file of that name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace tessera {

inline constexpr const char* kSettingsFolder = "settings";

struct SettingsRecord {
  // Whether config.textproto is there, and is not as the trainer wrote it.
  bool HasUsersConfig() const;

  // The trainer's own files, relative to the folder.
  std::vector<std::filesystem::path> Files() const;

  // Records that `config` applies from the step after `steps_done`, and deletes the records of
  // later steps.
  absl::Status Write(const std::string& config) const;

  std::filesystem::path folder;
  int64_t steps_done = 0;
  std::string resumed_config;  // The config in the checkpoint of `steps_done`, if there is one.
};

}  // namespace tessera
