// Trains configs/shakespeare.textproto in full, on real text.

#include <iostream>

#include "tests/test_data.h"
#include "tests/trainer_fixture.h"

namespace tessera {
namespace {

class ShakespeareTest : public TrainerFixture {};

TEST_F(ShakespeareTest, ReachesAValidationLossOf170) {
  TESSERA_SKIP_WITHOUT("text/tinyshakespeare.txt");
  const std::string text = ReadText(TestData("text/tinyshakespeare.txt"));
  ASSERT_EQ(text.size(), 1'115'394);
  std::filesystem::create_directory(folder() / "data");
  Write("data/shakespeare-train.txt", text.substr(0, 1'003'854));
  Write("data/shakespeare-validation.txt", text.substr(1'003'854));

  const Outcome outcome =
      Trainer({"--config=" + Runfile("configs/shakespeare.textproto"), "--ranks=4", "--out=out"});
  std::cout << outcome.out;
  ASSERT_THAT(outcome, Succeeds());
  EXPECT_THAT(outcome.out, testing::HasSubstr("FSDP 2, tensor 2"));
  EXPECT_LE(Metrics("out").at(1999).at("validation_loss"), 1.70);
}

}  // namespace
}  // namespace tessera
