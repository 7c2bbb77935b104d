// A kernel in front of an override. It follows the routes that Python has planned, and leaves it all other calls.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>

#include "cache.h"
#include "unboxed.h"

namespace gems {
namespace {

// What outlasts one registration.
struct State {
  std::optional<c10::SafeKernelFunction> stock;  // Empty on a device that has none.
  std::vector<Parameter> parameters;
  c10::DeviceType device_type;
  const volatile int64_t* listeners;
  std::atomic<bool> is_enabled = false;
  Cache cache;
};

// The call that this thread has passed to Python for want of a route.
struct PendingMiss {
  const State* state;
  const Call* call;
};

thread_local PendingMiss pending{};
thread_local bool in_gems = false;  // As `thread.in_gems` in planning/stock.py.

template <typename Type>
class Setting {
 public:
  Setting(Type& place, Type value) : place_(place), outer_(std::exchange(place, value)) {}
  ~Setting() { place_ = outer_; }

 private:
  Type& place_;
  Type outer_;
};

class Gate final : public c10::OperatorKernel {
 public:
  Gate(std::shared_ptr<State> state, c10::SafeKernelFunction python)
      : state_(std::move(state)), python_(std::move(python)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto alive = c10::intrusive_ptr<Gate>::reclaim_copy(this);  // The call may take the gate out.
    State& state = *state_;
    if (state.stock && (in_gems || !state.is_enabled)) return call_stock(op, keys, stack);

    const size_t count = state.parameters.size();
    const Call call(Arguments(*stack).slice(stack->size() - count), state.parameters, state.device_type);
    if (call.is_named && state.stock) return call_stock(op, keys, stack);
    const bool may_route = call.is_readable && !*state.listeners;
    Registers registers;
    const auto route = may_route ? state.cache.find(call, registers) : nullptr;
    if (route && route->action != Route::kPython) {
      const Setting inner_calls(in_gems, true);
      if (route->action == Route::kStock) return call_stock(op, keys, stack);
      Tensors made;
      if (route->served->run(call, registers, state.device_type, made)) {
        return route->served->replace_arguments(*stack, count, registers, call, made);
      }
    }
    const Setting miss(pending, may_route && !route ? PendingMiss{&state, &call} : PendingMiss{});
    python_.callBoxed(op, keys, stack);
  }

 private:
  void call_stock(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const c10::SafeKernelFunction& stock = *state_->stock;
    try {
      return stock.callBoxed(op, keys, stack);
    } catch (const c10::Error& error) {
      if (error.msg() != "SafeKernelFunction has been invalidated " + stock.debug()) throw;
    }
    // Whoever registered that kernel has taken it out. Python finds the one that lay beneath it.
    const Setting no_miss(pending, PendingMiss{});
    python_.callBoxed(op, keys, stack);
  }

  const std::shared_ptr<State> state_;
  const c10::SafeKernelFunction python_;
};

// What is registered: the gate, and what unboxed.h needs of it.
class Entry final : public c10::OperatorKernel {
 public:
  Entry(std::shared_ptr<State> state, c10::OperatorHandle op, c10::SafeKernelFunction python)
      : state_(state),
        op_(op),
        gate_(c10::KernelFunction::makeFromBoxedKernel(
            c10::BoxedKernel::makeFromFunctor(std::make_unique<Gate>(state, std::move(python))))) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    gate_.callBoxed(op, keys, stack);
  }

  // False if only Python may take the call.
  template <typename... Args>
  bool read(Call& call, const Args&... args) const {
    const Parameter* parameter = state_->parameters.data();
    (call.read(args, *parameter++), ...);
    call.finish(state_->device_type);
    return call.is_readable && !*state_->listeners;
  }

  Cache& cache() const { return state_->cache; }
  bool passes_all_on() const { return in_gems || !state_->is_enabled; }
  c10::DeviceType device_type() const { return state_->device_type; }
  static Setting<bool> unobserved() { return {in_gems, true}; }
  const c10::SafeKernelFunction* stock() const { return state_->stock ? &*state_->stock : nullptr; }
  const c10::OperatorHandle& op() const { return op_; }
  const c10::KernelFunction& boxed() const { return gate_; }

 private:
  const std::shared_ptr<State> state_;
  const c10::OperatorHandle op_;
  const c10::KernelFunction gate_;
};

struct Handle {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  std::shared_ptr<State> state;
  std::optional<torch::Library> library;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" {

// Takes note of the stock kernel, so it comes before Python's is registered. `on_host` has a 0 or a 1 for
// each parameter.
Handle* gems_open(const char* name, const char* overload, const char* key_name, const char* on_host,
                  const volatile int64_t* listeners) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto key = c10::parseDispatchKey(key_name);
  auto state = std::make_shared<State>();
  if (op.hasComputedKernelForDispatchKey(key)) state->stock = op.getComputedKernelForDispatchKey(key);
  state->device_type = c10::dispatchKeyToDeviceType(key);
  state->listeners = listeners;
  for (const auto& argument : op.schema().arguments()) {
    state->parameters.push_back({is_enumerated(argument), *on_host++ == '1' && state->device_type != c10::kCPU});
  }
  return new Handle{op, key, std::move(state), std::nullopt};
}

// Goes in front of the kernel that has been registered since.
void gems_register(Handle* handle, int64_t line) {
  Silence about_overriding;
  const c10::WarningUtils::WarningHandlerGuard quiet(&about_overriding);
  const auto& name = handle->op.operator_name();
  const auto python = handle->op.getComputedKernelForDispatchKey(handle->key);
  auto function = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Entry>(handle->state, handle->op, python));
  add_unboxed_entry<Entry>(function, name, static_cast<at::_ops::GemsOverloads*>(nullptr));
  handle->library.emplace(torch::Library::IMPL, std::string(*name.getNamespace()), handle->key, "gems' gate", line);
  handle->library->impl(c10::toString(name).c_str(), std::move(function));
}

void gems_unregister(Handle* handle) { handle->library.reset(); }

void gems_close(Handle* handle) { delete handle; }

void gems_reset(Handle* handle, bool is_enabled) {
  handle->state->is_enabled = is_enabled;
  handle->state->cache.clear();
}

// Whether this thread has a miss at this gate, and read it as Python has.
bool gems_is_pending(Handle* handle, bool deterministic, int64_t default_dtype, const int64_t* inputs,
                     int64_t count) {
  if (pending.state != handle->state.get()) return false;
  const Call& call = *pending.call;
  return call.signature[0] == deterministic && call.signature[1] == default_dtype &&
         c10::IntArrayRef(call.inputs).equals({inputs, static_cast<size_t>(count)});
}

void gems_store_route(Handle* handle, const int64_t* words, bool is_template) {
  handle->state->cache.store(*pending.call, std::make_shared<Route>(Words(words)), is_template);
}

int64_t gems_entries(Handle* handle) { return handle->state->cache.size(); }

void gems_set_in_gems(bool value) { in_gems = value; }

int64_t gems_dtype(const char* name) {
  const auto& dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(name);
  return static_cast<int64_t>(found == dtypes.end() ? c10::ScalarType::Undefined : found->second);
}

// Runs a program alone, so that it can be compared with Python's runner.
bool gems_evaluate(const int64_t* program, const int64_t* inputs, int64_t* results) {
  Words words(program);
  Registers registers;
  const bool passed = Program(words).evaluate(inputs, registers);
  if (passed) std::copy(registers.begin(), registers.end(), results);
  return passed;
}

}  // extern "C"
}  // namespace gems
