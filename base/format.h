// Numbers and other values as people like to read them.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tessera {

std::string FormatCount(int64_t count);          // 1,234,567
std::string FormatBytes(int64_t bytes);          // 512 MiB, or 1.5 GiB
std::string FormatDuration(double seconds);      // 42s, 3m05s, or 2h07m
std::string FormatSeconds(double seconds);       // 12.3 ms, or 4.56 s
std::string FormatDtype(c10::ScalarType dtype);  // bfloat16

// As Printable, but it keeps the line breaks.
std::string PrintableLines(std::string_view text);

// Quoted if need be, so that a shell takes it as one word and runs nothing in it.
std::string ShellWord(std::string_view text);

// The first row is the heading.
using Table = std::vector<std::vector<std::string>>;
// In lines, with the first column to the left and the others to the right.
std::string FormatTable(const Table& table);

// Values by name. As text, each is Printable and takes a line, and the last has no line break.
using Facts = std::vector<std::pair<std::string, std::string>>;
std::string FormatFacts(const Facts& facts);

}  // namespace tessera
