// Finds real data sets and models, which are not in the repository, under $TESSERA_TEST_DATA.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace tessera {

inline std::string TestData(const std::string& name) {
  const char* const folder = std::getenv("TESSERA_TEST_DATA");
  return folder == nullptr ? "" : (std::filesystem::path(folder) / name).string();
}

#define TESSERA_SKIP_WITHOUT(name) \
  if (TestData(name).empty())      \
  GTEST_SKIP() << "Set TESSERA_TEST_DATA to a folder that holds " << (name)

}  // namespace tessera
