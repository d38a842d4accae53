#include "parallel/host_list.h"

#include <gmock/gmock.h>

#include <random>

namespace tessera {
namespace {

TEST(HostListTest, TheFirstHostKeepsItsZeros) {
  EXPECT_EQ(FirstOfHostList("login").value(), "login");
  EXPECT_EQ(FirstOfHostList("n[01-04],m7").value(), "n01");
  EXPECT_EQ(FirstOfHostList("a-b.c,n[1,3]").value(), "a-b.c");
  EXPECT_EQ(FirstOfHostList("rack[2,5-6]n[009-010]-ib").value(), "rack2n009-ib");
}

TEST(HostListTest, AMalformedListIsRefused) {
  for (const char* list :
       {"", ",", "a,", "n[1", "n1]", "n[]", "n[1-]", "n[a]", "n[[1]]", "a b", "a,n[1-2-3]"}) {
    EXPECT_THAT(FirstOfHostList(list).status().message(), testing::HasSubstr("is no list of hosts"))
        << list;
  }
}

TEST(HostListTest, AnyTextGivesAnErrorOrAHostThatIsItsOwnList) {
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  const std::string letters = "nn00123[[]],,--. ";
  int hosts = 0;
  for (int i = 0; i < 100'000; ++i) {
    std::string list(random() % 12, ' ');
    for (char& letter : list) letter = letters[random() % letters.size()];
    const absl::StatusOr<std::string> first = FirstOfHostList(list);
    if (!first.ok()) continue;
    ++hosts;
    ASSERT_EQ(FirstOfHostList(*first).value(), *first) << list;
    ASSERT_EQ(FirstOfHostList(list + ",z[1-2]").value(), *first) << list;
  }
  EXPECT_GT(hosts, 1000);
}

}  // namespace
}  // namespace tessera
