// Formats numbers, tables and other values for people to read.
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

// Escapes control characters as Printable does, but keeps the line breaks.
std::string PrintableLines(std::string_view text);

// Quotes `text` if necessary, so that a shell reads it as one word and executes nothing in it.
std::string ShellWord(std::string_view text);

// The first row is the heading.
using Table = std::vector<std::vector<std::string>>;
// Returns one line for each row, with the first column aligned left and the others aligned right.
std::string FormatTable(const Table& table);

// Named values. FormatFacts puts each on a line of its own, with control characters escaped, and
// leaves the line break off the last.
using Facts = std::vector<std::pair<std::string, std::string>>;
std::string FormatFacts(const Facts& facts);

}  // namespace tessera
