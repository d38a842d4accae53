// Gives each end-to-end test an empty folder, and the trainer to run in it.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "tests/support/process.h"
#include "tests/support/temp_folder.h"

namespace tessera {

class TrainerFixture : public testing::Test {
 protected:
  static constexpr const char* kTiny =
      "--set=model { llama { dim: 16 layers: 1 heads: 2 } } data { sequence_length: 16 } steps: 4";

  TrainerFixture() { std::filesystem::create_directories(folder_); }

  // The absolute path of one of the test's Bazel runfiles.
  static std::string Runfile(const std::string& path) { return std::filesystem::absolute(path); }

  static std::vector<std::string> Command(std::vector<std::string> arguments,
                                          const std::string& program = "trainer/trainer") {
    arguments.insert(arguments.begin(), Runfile(program));
    return arguments;
  }

  const std::filesystem::path& folder() const { return folder_; }
  Outcome Trainer(const std::vector<std::string>& arguments) const {
    return Process(Command(arguments), folder_).Wait();
  }
  void Write(const std::string& file, const std::string& text) const {
    std::ofstream(folder_ / file) << text;
  }

  // The names of a run's checkpoints, complete or not.
  std::set<std::string> CheckpointsOf(const std::filesystem::path& out) const {
    std::set<std::string> names;
    std::error_code error;
    for (const auto& entry :
         std::filesystem::directory_iterator(folder_ / out / "checkpoints", error)) {
      if (entry.path().filename() != ".lock") names.insert(entry.path().filename());
    }
    return names;
  }

  std::vector<nlohmann::json> Metrics(const std::filesystem::path& out) const {
    std::vector<nlohmann::json> lines;
    std::ifstream file(folder_ / out / "metrics.jsonl");
    for (std::string line; std::getline(file, line);) lines.push_back(nlohmann::json::parse(line));
    return lines;
  }

  std::vector<double> Column(const std::filesystem::path& out, const std::string& key) const {
    std::vector<double> values;
    for (const nlohmann::json& line : Metrics(out)) {
      if (line.contains(key)) values.push_back(line[key]);
    }
    return values;
  }

 private:
  std::filesystem::path folder_ = TempFolderOfTest();
};

MATCHER(Succeeds, "") {
  *result_listener << "status " << arg.status << "\n" << arg.out << arg.err;
  return arg.status == 0 && arg.err.empty();
}

MATCHER_P2(FailsWith, status, text, "") {
  *result_listener << "status " << arg.status << "\n" << arg.out << arg.err;
  return arg.status == status && arg.err.find(text) != std::string::npos;
}

}  // namespace tessera
