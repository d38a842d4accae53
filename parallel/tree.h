// A binomial tree over a group's members, with member 0 at its root. Its depth, and the children of
// any member, are at most the logarithm of the group's size.
#pragma once

#include <algorithm>
#include <vector>

#include "parallel/range.h"

namespace tessera {

struct Tree {
  static int ParentOf(int member) { return member & (member - 1); }

  // The member and all that are below it.
  Range SubtreeOf(int member) const {
    return {member, member == 0 ? size : std::min(size, member + (member & -member))};
  }

  // In ascending order. Their subtrees follow each other.
  std::vector<int> ChildrenOf(int member) const {
    std::vector<int> children;
    for (int step = 1; member + step < SubtreeOf(member).end; step *= 2) {
      children.push_back(member + step);
    }
    return children;
  }

  int size;
};

}  // namespace tessera
