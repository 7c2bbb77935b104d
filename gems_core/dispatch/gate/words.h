// Reading the 64-bit words that encoding.py writes.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <vector>

namespace gems {

using Numbers = c10::SmallVector<int64_t, 64>;

class Words {
 public:
  explicit Words(const int64_t* first) : next_(first) {}

  int64_t one() { return *next_++; }

  std::vector<int64_t> numbers() {
    const int64_t count = one();
    next_ += count;
    return {next_ - count, next_};
  }

  template <typename Item>
  std::vector<Item> items() {
    std::vector<Item> result;
    for (int64_t left = one(); left > 0; --left) result.emplace_back(*this);
    return result;
  }

 private:
  const int64_t* next_;
};

}  // namespace gems
