// What a served route does: allocations and launches. recipes.py writes the words that are read here.
#pragma once

#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include "signature.h"

namespace gems {

using Numbers = std::vector<int64_t>;

class Words {
 public:
  explicit Words(const int64_t* first) : next_(first) {}

  int64_t one() { return *next_++; }

  Numbers counted() {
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

struct Read {
  int64_t slot, span;
  explicit Read(Words& words) : slot(words.one()), span(words.one()) {}
};

struct Allocation {
  enum : int64_t { kBool = -1, kByte = -2 };
  int64_t like;  // One of the above, or the slot whose dtype to take.
  Numbers shape, strides;
  explicit Allocation(Words& words) : like(words.one()), shape(words.counted()), strides(words.counted()) {}
};

struct Patch {
  int64_t parameter, slot;  // The parameter holds an offset into that slot's tensor.
  explicit Patch(Words& words) : parameter(words.one()), slot(words.one()) {}
};

// The driver's CUlaunchAttribute and CUlaunchConfig, spelled out so that the gate builds without cuda.h.
struct DependentLaunch {
  int id = 6;  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
  alignas(8) int value[16] = {1};
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const DependentLaunch* attributes;
  unsigned attribute_count;
};

struct Launch {
  using Launcher = int (*)(const LaunchConfig*, void* function, void** parameters, void** extra);
  using CurrentStream = int32_t (*)(int32_t device, void** stream);

  int64_t launcher, current_stream, function, threads, shared_bytes, dependent;
  Numbers grid, parameters;
  std::vector<Patch> patches;

  explicit Launch(Words& words)
      : launcher(words.one()),
        current_stream(words.one()),
        function(words.one()),
        threads(words.one()),
        shared_bytes(words.one()),
        dependent(words.one()),
        grid(words.counted()),
        parameters(words.counted()),
        patches(words.items<Patch>()) {}

  // The driver's status, 0 for success.
  int operator()(c10::IntArrayRef addresses, c10::Device device) const {
    // The driver reads as many bytes of each as the kernel declares, and the low ones come first.
    static_assert(std::endian::native == std::endian::little);
    c10::SmallVector<int64_t, 96> values(parameters.begin(), parameters.end());
    for (const auto& patch : patches) values[patch.parameter] += addresses[patch.slot];
    c10::SmallVector<void*, 96> places;
    for (auto& value : values) places.push_back(&value);
    void* stream = nullptr;
    if (const int status = reinterpret_cast<CurrentStream>(current_stream)(device.index(), &stream)) {
      return status;
    }
    const DependentLaunch attribute;
    const LaunchConfig config{{unsigned(grid[0]), unsigned(grid[1]), unsigned(grid[2])},
                              {unsigned(threads), 1, 1},
                              unsigned(shared_bytes),
                              stream,
                              &attribute,
                              unsigned(dependent)};
    const auto launch = reinterpret_cast<Launcher>(launcher);
    return launch(&config, reinterpret_cast<void*>(function), places.data(), nullptr);
  }
};

class Recipe {
 public:
  explicit Recipe(Words words)
      : inputs_(words.one()),
        result_(words.one()),
        written_span_(words.one()),
        reads_(words.items<Read>()),
        allocations_(words.items<Allocation>()),
        launches_(words.items<Launch>()) {}

  // An undefined tensor if nothing was launched, so that Python can take the call from its start.
  at::Tensor run(const Signature& call) const {
    if (call.tensors.size() != inputs_) return {};
    c10::SmallVector<int64_t, 8> addresses;
    for (const auto* tensor : call.tensors) addresses.push_back(address(*tensor));
    for (const auto& read : reads_) {
      const int64_t distance = addresses[read.slot] - addresses[result_];
      if (-read.span < distance && distance < written_span_) return {};
    }

    const auto device = call.tensors[0]->device();
    const c10::DeviceGuard guard(device);
    c10::SmallVector<at::Tensor, 2> made;
    for (const auto& allocation : allocations_) {
      const auto options = at::TensorOptions(device).dtype(dtype(allocation, call));
      try {
        made.push_back(at::empty_strided(allocation.shape, allocation.strides, options));
      } catch (const c10::OutOfMemoryError&) {
        return {};
      }
      addresses.push_back(address(made.back()));
    }
    for (const auto& launch : launches_) {
      const int status = launch(addresses, device);
      // A thread that has not used the device yet has no context, which Triton's own launcher sets up.
      if (status && &launch == &launches_.front()) return {};
      TORCH_CHECK(!status, "gems: a kernel failed to launch, with the driver's status ", status);
    }
    return result_ < inputs_ ? *call.tensors[result_] : made[result_ - inputs_];
  }

 private:
  static int64_t address(const at::Tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.data_ptr()); }

  static at::ScalarType dtype(const Allocation& allocation, const Signature& call) {
    if (allocation.like >= 0) return call.tensors[allocation.like]->scalar_type();
    return allocation.like == Allocation::kBool ? at::kBool : at::kByte;
  }

  size_t inputs_, result_;
  int64_t written_span_;
  std::vector<Read> reads_;
  std::vector<Allocation> allocations_;
  std::vector<Launch> launches_;
};

}  // namespace gems
