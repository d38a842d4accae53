#include "trainer/cli/command_line.h"

#include <gmock/gmock.h>

#include <cstdlib>

namespace tessera {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string ErrorIn(const std::vector<std::string>& arguments) {
  return std::string(CommandLine::Parse(arguments).status().message());
}

TEST(CommandLineTest, FlagsRepeatInOrderAndInEitherSpelling) {
  const std::vector<std::string> arguments = {"--config=a", "--set", "x: \"y=z\"", "verify",
                                              "--config",   "b",     "--ranks=3"};
  const CommandLine line = CommandLine::Parse(arguments).value();
  EXPECT_EQ(line.command, CommandLine::Command::kVerify);
  EXPECT_THAT(line.configs, ElementsAre("a", "b"));
  EXPECT_THAT(line.sets, ElementsAre("x: \"y=z\""));
  EXPECT_EQ(line.ranks, 3);
}

TEST(CommandLineTest, ASwitchLeavesTheNextWordAlone) {
  const CommandLine line =
      CommandLine::Parse(std::vector<std::string>{"--json", "plan", "--ranks=16384"}).value();
  EXPECT_TRUE(line.json);
  EXPECT_EQ(line.command, CommandLine::Command::kPlan);
  EXPECT_THAT(CommandLine::Parse(std::vector<std::string>{"--trace=3,10-12"})->trace.value(),
              ElementsAre(Range{3, 4}, Range{10, 13}));
  EXPECT_THAT(ErrorIn({"plan", "--json=false"}), HasSubstr("takes no value"));
  EXPECT_THAT(ErrorIn({"--search"}), HasSubstr("belongs to the command plan"));
  EXPECT_THAT(ErrorIn({"plan", "--calibrate", "--ranks=512"}), HasSubstr("from 1 to 256"));
  EXPECT_THAT(ErrorIn({"--trace=4-3"}), HasSubstr("as in --trace=3,10-12"));
  EXPECT_THAT(ErrorIn({"--trace=1-9999"}), HasSubstr("1000 at most"));
}

TEST(CommandLineTest, SeveralHostsNeedAllTheirFlags) {
  std::vector<std::string> flags = {"--ranks=2", "--hosts=2", "--host_index=1"};
  EXPECT_THAT(ErrorIn(flags), HasSubstr("need all of"));
  flags.emplace_back("--rendezvous=[::1]:29500");
  EXPECT_EQ(CommandLine::Parse(flags)->first_host, "::1");
  flags.emplace_back("--host_index=2");
  EXPECT_THAT(ErrorIn(flags), HasSubstr("must be below --hosts (2)"));
  EXPECT_THAT(ErrorIn({"--rendezvous=node0"}), HasSubstr("as in node0:29500"));
  EXPECT_THAT(ErrorIn({"--max_restarts=2"}), HasSubstr("with --out"));
}

TEST(CommandLineTest, OnlyTheTrainersOwnFlagsAreTakenAndListed) {
  EXPECT_THAT(ErrorIn({"--flagfile=a"}), HasSubstr("There is no flag"));
  EXPECT_THAT(ErrorIn({"--hosts=two"}), HasSubstr("--hosts is two, but must be a number from 1"));
  EXPECT_THAT(ErrorIn({"--step=1.5"}), HasSubstr("must be a whole number"));
  EXPECT_THAT(CommandLine::Usage(), HasSubstr("\n  --trace[=STEPS]         For train and plan"));
  EXPECT_THAT(CommandLine::Usage(), testing::Not(HasSubstr("flagfile")));
  EXPECT_TRUE(CommandLine::Parse(std::vector<std::string>{"plan", "--json"})->json);
  EXPECT_FALSE(CommandLine::Parse(std::vector<std::string>{"--trace"})->json);
}

TEST(CommandLineTest, ATildeMeansHome) {
  setenv("HOME", "/somewhere", /*replace=*/1);
  EXPECT_EQ(CommandLine::Parse(std::vector<std::string>{"--out=~/run"})->out, "/somewhere/run");
}

TEST(CommandLineTest, MistakesNameTheFix) {
  EXPECT_THAT(ErrorIn({"--rank=2"}), HasSubstr("Did you mean --ranks?"));
  EXPECT_THAT(ErrorIn({"evaluate"}), HasSubstr("Did you mean eval?"));
  EXPECT_THAT(ErrorIn({"run.textproto"}), HasSubstr("--config=run.textproto"));
  EXPECT_THAT(ErrorIn({"--out", "--ranks=2"}), HasSubstr("--out needs a value"));
  EXPECT_THAT(ErrorIn({"--ranks=1000000"}), HasSubstr("from 1 to 256"));
  EXPECT_THAT(ErrorIn({"--against=seed: 2"}), HasSubstr("belongs to the command verify"));
  EXPECT_THAT(ErrorIn({"export", "--to=a"}), HasSubstr("export needs --out"));
  EXPECT_THAT(ErrorIn({"export", "--out=a"}), HasSubstr("export needs --to"));
  EXPECT_THAT(ErrorIn({"export", "--dtype=int8"}), HasSubstr("float32, bfloat16 or float16"));
  EXPECT_THAT(ErrorIn({"--step=3", "--out=a"}),
              HasSubstr("belongs to the commands eval, export, generate and predict"));
  EXPECT_THAT(ErrorIn({"train", "--set=steps:", "5"}), HasSubstr("missing its quotes"));
}

}  // namespace
}  // namespace tessera
