// Seeded damage to good inputs. tools/ci/fuzz.sh searches further.
#include <random>
#include <string>

#include "absl/strings/escaping.h"
#include "tests/fuzz/parsers.h"
#include "tests/support/temp_folder.h"

namespace tessera {
namespace {

void Damage(std::string& input, std::mt19937& random) {
  const std::vector<std::string> words = {"0",
                                          "-1",
                                          "1e99",
                                          "9223372036854775807",
                                          "../",
                                          "/",
                                          "[",
                                          "\n",
                                          "null",
                                          std::string(8, '\xff'),
                                          std::string(8, '\0'),
                                          std::string(7, '\0') + '\x80'};
  const size_t place = random() % (input.size() + 1);
  const std::string& word = words[random() % words.size()];
  const size_t length = 1 + random() % 8;
  switch (random() % 6) {
    case 0:
      input.replace(place, 1, 1, static_cast<char>(random()));
      break;
    case 1:
      input.replace(place, word.size(), word);
      break;
    case 2:
      input.replace(place, 1, word);
      break;
    case 3:
      input.erase(place, length);
      break;
    case 4:
      input.insert(place, input.substr(place, length));
      break;
    default:
      input.resize(place);
  }
}

using PropertyTest = InTempFolder;

TEST_F(PropertyTest, ADamagedInputIsRefusedOrGivesASoundResult) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (const Parser& parser : Parsers()) {
    SCOPED_TRACE(parser.name);
    int accepted = 0;
    int refused = 0;
    const std::vector<std::string> seeds = parser.seeds();
    for (const std::string& seed : seeds) {
      EXPECT_TRUE(parser.check(seed)) << absl::CEscape(seed);
      for (int round = 0; round < 6000 / std::ssize(seeds); ++round) {
        std::string input = seed;
        for (int times = round % 3; times >= 0; --times) Damage(input, random);
        ASSERT_NO_THROW(++(parser.check(input) ? accepted : refused)) << absl::CEscape(input);
      }
    }
    EXPECT_GT(accepted, 10);
    EXPECT_GT(refused, 10);
  }
}

}  // namespace
}  // namespace tessera
