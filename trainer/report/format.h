// Numbers as people like to read them.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>

namespace tessera {

std::string FormatCount(int64_t count);          // 1,234,567
std::string FormatBytes(int64_t bytes);          // 512 MiB, or 1.5 GiB
std::string FormatDuration(double seconds);      // 42s, 3m05s, or 2h07m
std::string FormatDtype(c10::ScalarType dtype);  // bfloat16

}  // namespace tessera
