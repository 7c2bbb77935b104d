// The gate's launch on NVIDIA. driver.py makes each handle, and the same launch from Python.
#include <dlfcn.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <tuple>
#include <utility>
#include <vector>

namespace {

// The driver's CUlaunchAttribute and CUlaunchConfig, spelled out so that this builds without cuda.h.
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

using LaunchKernel = int (*)(const LaunchConfig*, void* function, void** parameters, void** extra);
using CurrentStream = int32_t (*)(int32_t device, void** stream);

enum Word { kLaunchKernel, kCurrentStream, kFunction, kThreads, kSharedBytes, kDependent };

}  // namespace

extern "C" int gems_launch(const int64_t* handle, int device, const int64_t* grid, int64_t* words, size_t count) {
  // The driver reads as many bytes of each word as the kernel declares, and the low ones come first.
  static_assert(std::endian::native == std::endian::little);
  int64_t no_scratch = 0;  // Each kernel ends with one or two pointers to Triton's own scratch.
  std::vector<void*> places(count + 2, &no_scratch);
  for (size_t i = 0; i < count; ++i) places[i] = words + i;
  void* stream = nullptr;
  if (const int status = reinterpret_cast<CurrentStream>(handle[kCurrentStream])(device, &stream)) return status;
  const DependentLaunch attribute;
  const LaunchConfig config{{unsigned(grid[0]), unsigned(grid[1]), unsigned(grid[2])},
                            {unsigned(handle[kThreads]), 1, 1},
                            unsigned(handle[kSharedBytes]),
                            stream,
                            &attribute,
                            unsigned(handle[kDependent])};
  const auto launch = reinterpret_cast<LaunchKernel>(handle[kLaunchKernel]);
  return launch(&config, reinterpret_cast<void*>(handle[kFunction]), places.data(), nullptr);
}

// As stock's kernels do it. `set_offset` would also make cuDNN's recurrent layers seed their dropout again.
extern "C" bool gems_take_state(void* generator, uint64_t count, uint64_t* seed, uint64_t* offset) try {
  using PhiloxEngineInputs = std::pair<uint64_t, uint64_t> (*)(void* generator, uint64_t count);
  static void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  static void* const method = library ? dlsym(library, "_ZN2at17CUDAGeneratorImpl20philox_engine_inputsEm") : nullptr;
  if (method) std::tie(*seed, *offset) = reinterpret_cast<PhiloxEngineInputs>(method)(generator, count);
  return method;
} catch (const std::exception&) {
  return false;
}
