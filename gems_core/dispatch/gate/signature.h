// What the gate keeps of a call that it reads: every number, or only their hash.
#pragma once

#include "reader.h"
#include "words.h"

namespace gems {

constexpr uint64_t kOdd = 0x9E3779B97F4A7C15, kOtherOdd = 0xD6E8FEB86659FD93;

inline uint64_t mixed(uint64_t a, uint64_t b) {
  const auto product = static_cast<unsigned __int128>(a) * b;
  return static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
}

// Each pair of numbers takes one multiplication, and none waits for the one before.
inline size_t hash_of(c10::IntArrayRef numbers) {
  uint64_t sum = numbers.size(), left = kOdd, right = kOtherOdd;
  for (size_t i = 0; i < numbers.size(); i += 2, left += kOtherOdd, right += kOdd * 3) {
    sum += mixed(numbers[i] ^ left, (i + 1 < numbers.size() ? numbers[i + 1] : 0) ^ right);
  }
  return mixed(sum ^ kOtherOdd, kOdd);
}

// A hash of a call's numbers, taken as they are read.
class RunningHash {
 public:
  uint64_t value = kOdd;

  void add_to_signature(auto... items) { (mix(items), ...); }

  void add_input(int64_t number) { mix(number); }

  void add_layout(const at::Tensor&, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    for (size_t axis = 0; axis < sizes.size(); ++axis) mix(sizes[axis], strides[axis]);
  }

 private:
  void mix(uint64_t a, uint64_t b = 0) { value = mixed(value ^ a, kOtherOdd ^ b); }
};

// All that a call left to stock needs. In a model the gate's code is out of the cache, and this takes less of it.
struct Digest : Reader<Digest>, RunningHash {
  Digest(auto arguments, const Parameter* parameters, c10::DeviceType device_type) {
    read_all(arguments, parameters, device_type);
  }
};

class Call : public Reader<Call> {
 public:
  Numbers signature, inputs;
  size_t signature_hash;
  c10::SmallVector<const at::Tensor*, 8> tensors;  // By slot.
  RunningHash digest;  // It covers the inputs too. An earlier `Digest` may have read a flag that has since changed.

  Call(auto arguments, const Parameter* parameters, c10::DeviceType device_type) {
    read_all(arguments, parameters, device_type);
    signature_hash = hash_of(signature);
  }

 private:
  friend Reader;

  // `append` calls memcpy, which takes longer than these few words do.
  C10_ALWAYS_INLINE static int64_t* extend(Numbers& numbers, size_t count) {
    const size_t size = numbers.size();
    if (C10_UNLIKELY(size + count > numbers.capacity())) numbers.reserve(size + count);
    numbers.set_size(size + count);
    return numbers.data() + size;
  }

  C10_ALWAYS_INLINE void add_to_signature(auto... items) {
    digest.add_to_signature(items...);
    int64_t* next = extend(signature, sizeof...(items));
    ((*next++ = items), ...);
  }

  void add_input(int64_t number) {
    digest.add_input(number);
    *extend(inputs, 1) = number;
  }

  void add_layout(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    digest.add_layout(tensor, sizes, strides);
    int64_t* const layout = extend(inputs, 2 * sizes.size());
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      layout[axis] = sizes[axis], layout[sizes.size() + axis] = strides[axis];
    }
    tensors.push_back(&tensor);
  }
};

}  // namespace gems
