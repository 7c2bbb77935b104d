// A kernel in front of an override. It repeats what Python decided before, and leaves it every other call.
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "recipe.h"

namespace gems {
namespace {

constexpr size_t kMaxRoutes = 4096;

class Gate;

// The call that this thread has passed to Python for want of a route.
struct Question {
  const Gate* gate;
  const Key* key;
};

// Guards every gate's routes. A fork waits for it, so that no child inherits it held.
std::mutex routing;
const int on_fork = pthread_atfork([] { routing.lock(); }, [] { routing.unlock(); }, [] { routing.unlock(); });

thread_local Question question{};
thread_local bool in_stock = false;

template <typename Value>
class Setting {
 public:
  Setting(Value& place, Value value) : place_(place), outer_(std::exchange(place, value)) {}
  ~Setting() { place_ = outer_; }

 private:
  Value& place_;
  Value outer_;
};

using Route = std::shared_ptr<const Recipe>;  // Null for stock PyTorch.

class Gate final : public c10::OperatorKernel {
 public:
  std::optional<c10::SafeKernelFunction> python;
  std::atomic<int64_t> stock_below = 0;

  Gate(c10::SafeKernelFunction stock, Measure measure, const volatile int64_t* watchers)
      : stock_(std::move(stock)), measure_(measure), watchers_(watchers) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto alive = c10::intrusive_ptr<Gate>::reclaim_copy(this);  // The call may take the gate out.
    const size_t count = op.schema().arguments().size();
    const Arguments args = Arguments(*stack).slice(stack->size() - count);
    const bool watched = *watchers_ != 0;
    if (in_stock || (!watched && measure_(args) < stock_below)) return stock_.callBoxed(op, keys, stack);

    Signature call;
    const bool keyed = !watched && call.read(args);
    const std::optional<Route> route = keyed ? find(call.key) : std::nullopt;
    if (route && !*route) {
      const Setting inner_calls_too(in_stock, true);
      return stock_.callBoxed(op, keys, stack);
    }
    if (route) {
      if (at::Tensor result = (*route)->run(call); result.defined()) {
        stack->resize(stack->size() - count);
        stack->emplace_back(std::move(result));
        return;
      }
    }
    const Setting asking(question, keyed && !route ? Question{this, &call.key} : Question{});
    python->callBoxed(op, keys, stack);
  }

  void learn(const int64_t* words) {
    // Another thread may have changed the flag between the question and Python's plan.
    if (question.gate != this || question.key->front() != at::globalContext().deterministicAlgorithms()) return;
    Route route = words ? std::make_shared<Recipe>(Words(words)) : nullptr;
    const std::lock_guard lock(routing);
    if (routes_.size() >= kMaxRoutes) routes_.clear();
    routes_.emplace(*question.key, std::move(route));
  }

  void forget() {
    stock_below = 0;
    const std::lock_guard lock(routing);
    routes_.clear();
  }

 private:
  std::optional<Route> find(const Key& key) {
    const std::lock_guard lock(routing);
    const auto found = routes_.find(key);
    return found == routes_.end() ? std::nullopt : std::optional(found->second);
  }

  const c10::SafeKernelFunction stock_;
  const Measure measure_;
  const volatile int64_t* const watchers_;
  std::unordered_map<Key, Route, KeyHash> routes_;
};

struct Handle {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  std::unique_ptr<Gate> unregistered;
  Gate* gate = unregistered.get();
  std::optional<torch::Library> library;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" {

// Takes note of the stock kernel, so it comes before Python's is registered. Null if there can be no gate.
Handle* gems_open(const char* name, const char* overload, const char* key, const char* measure,
                  const volatile int64_t* watchers) try {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto dispatch_key = c10::parseDispatchKey(key);
  const Measure size = measure_named(measure);
  if (!size) return nullptr;
  auto gate = std::make_unique<Gate>(op.getComputedKernelForDispatchKey(dispatch_key), size, watchers);
  return new Handle{op, dispatch_key, std::move(gate)};
} catch (const std::exception&) {
  return nullptr;
}

// Goes in front of the kernel that has been registered since. If that fails, Python's stays in force.
void gems_register(Handle* handle) try {
  Silence about_overriding;
  const c10::WarningUtils::WarningHandlerGuard quiet(&about_overriding);
  handle->gate->python = handle->op.getComputedKernelForDispatchKey(handle->key);
  handle->library.emplace(torch::Library::IMPL, "aten", handle->key, __FILE__, __LINE__);
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::move(handle->unregistered));
  handle->library->impl(c10::toString(handle->op.operator_name()).c_str(), std::move(kernel));
} catch (const std::exception&) {
  handle->gate = nullptr;
}

void gems_close(Handle* handle) { delete handle; }

void gems_pass_below(Handle* handle, int64_t size) {
  if (handle->gate) handle->gate->stock_below = size;
}

// Answers the thread's question: with a recipe, or with null for stock PyTorch.
void gems_learn(Handle* handle, const int64_t* words) {
  if (handle->gate) handle->gate->learn(words);
}

void gems_forget(Handle* handle) {
  if (handle->gate) handle->gate->forget();
}

}  // extern "C"
}  // namespace gems
