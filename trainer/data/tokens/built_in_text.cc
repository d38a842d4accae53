#include "trainer/data/tokens/built_in_text.h"

#include <array>
#include <string>

#include "absl/strings/str_cat.h"

namespace tessera {
namespace {

constexpr std::array kSmall = {"zero",    "one",     "two",       "three",    "four",
                               "five",    "six",     "seven",     "eight",    "nine",
                               "ten",     "eleven",  "twelve",    "thirteen", "fourteen",
                               "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"};
constexpr std::array kTens = {"twenty", "thirty",  "forty",  "fifty",
                              "sixty",  "seventy", "eighty", "ninety"};

std::string InWords(int number) {
  if (number < 20) return kSmall[number];
  const std::string tens = kTens[number / 10 - 2];
  return number % 10 == 0 ? tens : absl::StrCat(tens, "-", kSmall[number % 10]);
}

// Visits each pair of numbers below 100 once, because the stride is coprime to the number of pairs.
std::string Sums() {
  constexpr int kPairs = 100 * 100;
  constexpr int kStride = 6181;
  std::string text;
  for (int line = 0; line < kPairs; ++line) {
    const int pair = line * kStride % kPairs;
    const int a = pair / 100;
    const int b = pair % 100;
    const bool subtracts = a + b >= 100;
    if (subtracts && a < b) continue;
    absl::StrAppend(&text, InWords(a), subtracts ? " minus " : " plus ", InWords(b), " is ",
                    InWords(subtracts ? a - b : a + b), ".\n");
  }
  return text;
}

}  // namespace

TokenFile BuiltInText(bool held_out) {
  static const DataFile& all = *new DataFile(DataFile::InMemory("the built-in text", Sums()));
  const int64_t cut = all.size() / 10 * 9;
  return {held_out ? TokenArray(all, cut, all.size() - cut, {}) : TokenArray(all, 0, cut, {})};
}

}  // namespace tessera
