// Runs each test of a fixture in an empty folder of its own.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>

namespace tessera {

inline std::string TempFolderOfTest() {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  return testing::TempDir() + test.test_suite_name() + "." + test.name();
}

class InTempFolder : public testing::Test {
 protected:
  InTempFolder() {
    const std::string folder = TempFolderOfTest();
    std::filesystem::remove_all(folder);
    std::filesystem::create_directories(folder);
    std::filesystem::current_path(folder);
  }
  ~InTempFolder() override { std::filesystem::current_path(before_); }

  static void Write(const std::filesystem::path& file, std::string_view bytes) {
    std::ofstream(file, std::ios::binary) << bytes;
  }

  static std::string Read(const std::filesystem::path& file) {
    std::ifstream stream(file, std::ios::binary);
    return {std::istreambuf_iterator<char>(stream), {}};
  }

 private:
  std::filesystem::path before_ = std::filesystem::current_path();
};

// For a Status or a StatusOr.
MATCHER(IsOk, "") {
  if constexpr (requires { arg.status(); }) {
    *result_listener << arg.status();
  }
  return arg.ok();
}

MATCHER_P(IsBadInput, text, "") {
  const auto status = [&] {
    if constexpr (requires { arg.status(); }) {
      return arg.status();
    } else {
      return arg;
    }
  }();
  *result_listener << status;
  return IsInvalidArgument(status) && status.message().find(text) != std::string_view::npos;
}

}  // namespace tessera
