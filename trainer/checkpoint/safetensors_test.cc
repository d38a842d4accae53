#include "trainer/checkpoint/safetensors.h"

#include <ATen/ATen.h>

#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"

namespace tessera {
namespace {

std::string File(const std::string& header, const std::string& data, uint64_t more = 0) {
  const uint64_t length = header.size() + more;
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

std::string Entry(const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "U8", const std::string& name = "a") {
  return "\"" + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

class SafetensorsTest : public InTempFolder {
 protected:
  static absl::StatusOr<StoredTensors> Open(const std::string& bytes) {
    Write(kWeightsFile, bytes);
    return OpenSafetensors(".");
  }
};

TEST_F(SafetensorsTest, ReadsOnlyTheRegionOfAnUnpaddedFile) {
  const StoredTensors stored =
      Open(File("{" + Entry("[2,3]", "[1,7]") + "," + Entry("[]", "[0,1]", "I8", "b") +
                    R"(,"__metadata__":{}})",
                "\xFF\1\2\3\4\5\6"))
          .value();
  std::filesystem::resize_file(kWeightsFile, std::filesystem::file_size(kWeightsFile) - 1);
  EXPECT_TRUE(
      Near(stored.Read("a", {{{2, 3}, {{0, 2}, {0, 2}}}, {1, 4}}).value(), Values({2, 4, 5})));
  EXPECT_TRUE(Near(stored.Read("b", Region::Whole({})).value(), Values({-1})));
  EXPECT_THAT(stored.Read("a", Region::Whole({2, 3})), IsBadInput("is cut short"));
}

TEST_F(SafetensorsTest, AFileThatIsCutAnywhereIsRefused) {
  const std::string whole = SafetensorsHeader({{"a", at::kFloat, {2}}}) + "12345678";
  EXPECT_THAT(Open(whole), IsOk());
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(Open(whole.substr(0, size)), IsBadInput("model.safetensors is cut short"));
  }
  EXPECT_THAT(Open(whole + "9"), IsBadInput("is too long"));
}

TEST_F(SafetensorsTest, AbsurdHeadersAreRefused) {
  const auto open = [](const std::string& entries) {
    return Open(File("{" + entries + "}", "1234"));
  };
  EXPECT_THAT(Open(File("{}", "", uint64_t{1} << 63)), IsBadInput("the limit is 100000000"));
  EXPECT_THAT(Open("version 1\noid sha256:0\n"), IsBadInput("Git LFS pointer"));
  EXPECT_THAT(Open(File(std::string(1'000'000, '['), "")), IsBadInput("nested more than 64 deep"));
  EXPECT_THAT(Open(File("[]", "")), IsBadInput("must be a JSON object"));
  EXPECT_THAT(open("\"a\":"), IsBadInput("is not valid JSON"));
  EXPECT_THAT(open("\"a\":3"), IsBadInput("a lacks its dtype"));
  EXPECT_THAT(open(Entry("[4]", "[0,4]", "F8_E5M2")),
              IsBadInput("\"F8_E5M2\", which is not supported"));
  for (const char* const shape :
       {"[-4]", "[4.5]", "4", "[4294967296,4294967296,4]", "[0,18446744073709551615]"}) {
    EXPECT_THAT(open(Entry(shape, "[0,4]")), IsBadInput("impossible shape")) << shape;
  }
  for (const char* const offsets : {"[-4,0]", "[4]", "null", "[18446744073709551612,0]"}) {
    EXPECT_THAT(open(Entry("[4]", offsets)), IsBadInput("impossible data_offsets")) << offsets;
  }
  EXPECT_THAT(open(Entry("[3]", "[0,4]")), IsBadInput("has 4 bytes, but its shape takes 3"));
  EXPECT_THAT(open(Entry("[4]", "[0,4]") + "," + Entry("[1]", "[3,4]", "U8", "b")),
              IsBadInput("overlap"));
}

TEST_F(SafetensorsTest, AnIndexMustBeRightAndStayInItsFolder) {
  const auto open = [](const std::string& places) {
    Write(kWeightsIndex, R"({"weight_map":{)" + places + "}}");
    return OpenSafetensors(".");
  };
  EXPECT_THAT(OpenSafetensors("."), IsBadInput("has neither model.safetensors"));
  Write("1", File("{" + Entry("[1]", "[0,1]") + "}", "x"));
  Write("2", File("{" + Entry("[1]", "[0,1]", "U8", "b") + "}", "y"));
  EXPECT_EQ(open(R"("a":"1","b":"2")")->Read("b", Region::Whole({1}))->item<int>(), 'y');
  EXPECT_THAT(open(R"("a":"1","b":"1")"), IsBadInput("puts b in 1, but it is not there"));
  EXPECT_THAT(open(R"("a":"1","b":"3")"), IsBadInput("Cannot read ./3"));
  EXPECT_THAT(open(R"("a":"../1")"), IsBadInput("in its own folder"));
}

}  // namespace
}  // namespace tessera
