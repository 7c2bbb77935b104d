// Taking a call's random state from a generator, as planning/generators.py does.
#pragma once

#include <c10/core/GeneratorImpl.h>

#include <mutex>

namespace gems {

// A driver's `gems_take_state`, which plugin/drivers.py describes.
using TakeState = bool (*)(void* generator, uint64_t count, uint64_t* seed, uint64_t* offset);

struct RandomState {
  uint64_t seed = 0, offset = 0;

  // Under the lock that stock's kernels take. False if the generator keeps no offset, or a graph is being captured.
  bool take(c10::GeneratorImpl& generator, uint64_t count, TakeState drivers) try {
    const std::lock_guard lock(generator.mutex_);
    if (drivers && drivers(&generator, count, &seed, &offset)) return true;
    offset = generator.get_offset(), seed = generator.current_seed();
    generator.set_offset(offset + count);
    return true;
  } catch (const std::exception&) {
    return false;
  }

  // For a call that starts again, unless another has drawn since.
  void give_back(c10::GeneratorImpl& generator, uint64_t count) const {
    const std::lock_guard lock(generator.mutex_);
    if (generator.get_offset() == offset + count) generator.set_offset(offset);
  }

  // What a `StateWord` of this number stands for.
  int32_t word(int64_t number) const {
    constexpr uint64_t kWordsInABlock = 4;
    return static_cast<int32_t>((number < 2 ? seed : offset / kWordsInABlock) >> (number % 2 * 32));
  }
};

}  // namespace gems
