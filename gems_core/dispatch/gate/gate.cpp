// A kernel in front of an override. It follows the routes that Python has planned, and leaves it all other calls.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>

#include "cache.h"
#include "unboxed.h"

namespace gems {
namespace {

// What outlasts one registration. In a model it is out of the processor's cache, so what each call reads is together.
struct alignas(64) State {
  std::optional<c10::SafeKernelFunction> stock;  // Empty on a device that has none.
  c10::DeviceType device_type;
  std::atomic<bool> is_enabled = false;
  const volatile int64_t* listeners;
  std::atomic<size_t> longest_list = SIZE_MAX;  // A call with a longer one is stock's, and has no route.
  c10::SmallVector<Parameter, 8> parameters;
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
  Gate(std::shared_ptr<State> state, c10::OperatorHandle op, c10::SafeKernelFunction python)
      : state_(std::move(state)), op_(op), python_(std::move(python)) {}

  // The boxed entry.
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto alive = c10::intrusive_ptr<Gate>::reclaim_copy(this);  // The call may take the gate out.
    if (passes_all_on()) return call_stock(keys, stack);
    const size_t count = state_->parameters.size();
    const Arguments arguments = Arguments(*stack).slice(stack->size() - count);
    if (is_known_as_stocks(read<Digest>(arguments))) return call_stock(keys, stack);
    const auto call = read<Call>(arguments);
    Registers registers;
    Tensors made;
    const Outcome outcome = follow(call, registers, made);
    if (outcome.ran) return outcome.ran->served->replace_arguments(*stack, count, registers, call, made);
    outcome.is_stocks ? call_stock(keys, stack) : call_python(keys, stack, outcome.is_miss ? &call : nullptr);
  }

  // One call at the typed entry. It is over, with these `results`, unless `stock` is to be called while this lasts.
  class Turn {
   public:
    [[gnu::noinline, gnu::hot, gnu::flatten]] Turn(Gate& gate, c10::DispatchKeySet keys,
                                                   c10::ArrayRef<Argument> arguments) {
      gate.take(*this, keys, arguments);
      if (stock.function) inner_calls_.emplace(in_gems, true);
    }
    [[gnu::noinline, gnu::hot]] ~Turn() {}

    Callee stock;
    Tensors results;

   private:
    std::optional<Setting<bool>> inner_calls_;
  };

 private:
  struct Outcome {
    std::shared_ptr<const Route> ran = nullptr;
    bool is_stocks = false, is_miss = false;  // With none of the three, the call is Python's.
  };

  bool passes_all_on() const {
    return state_->stock && (in_gems || !state_->is_enabled.load(std::memory_order_relaxed));
  }

  template <typename Kept>
  Kept read(auto arguments) const {
    return Kept(arguments, state_->parameters.data(), state_->device_type);
  }

  bool may_route(const auto& call) const { return call.is_readable && !*state_->listeners; }

  bool is_known_as_stocks(const Digest& call) const {
    if (!state_->stock) return false;
    const bool has_long_list = call.longest_list > state_->longest_list.load(std::memory_order_relaxed);
    return call.is_named || (may_route(call) && (has_long_list || state_->cache.was_left_to_stock(call)));
  }

  void take(Turn& turn, c10::DispatchKeySet keys, c10::ArrayRef<Argument> arguments) {
    const bool is_stocks = passes_all_on() || is_known_as_stocks(read<Digest>(arguments));
    is_stocks ? leave_to_stock(turn, keys, arguments) : take_by_route(turn, keys, arguments);
  }

  // Apart, so that a small call touches neither this code nor its large frame.
  C10_NOINLINE void take_by_route(Turn& turn, c10::DispatchKeySet keys, c10::ArrayRef<Argument> arguments) {
    const auto alive = c10::intrusive_ptr<Gate>::reclaim_copy(this);
    const auto call = read<Call>(arguments);
    Registers registers;
    Tensors made;
    const Outcome outcome = follow(call, registers, made);
    if (outcome.ran) return outcome.ran->served->append_results(turn.results, registers, call, made);
    if (outcome.is_stocks) return leave_to_stock(turn, keys, arguments);
    c10::Stack stack = boxed(arguments);
    call_python(keys, &stack, outcome.is_miss ? &call : nullptr);
    unbox(stack, turn.results);
  }

  void leave_to_stock(Turn& turn, c10::DispatchKeySet keys, c10::ArrayRef<Argument> arguments) {
    turn.stock = Callee::of(*state_->stock);
    if (!turn.stock.function) box_for_stock(turn, keys, arguments);
  }

  C10_NOINLINE void box_for_stock(Turn& turn, c10::DispatchKeySet keys, c10::ArrayRef<Argument> arguments) {
    const auto alive = c10::intrusive_ptr<Gate>::reclaim_copy(this);
    c10::Stack stack = boxed(arguments);
    call_stock(keys, &stack);
    unbox(stack, turn.results);
  }

  Outcome follow(const Call& call, Registers& registers, Tensors& made) const {
    if (!may_route(call)) return {};
    auto route = state_->cache.find(call, registers);
    if (!route) return {.is_miss = true};
    if (!route->served) return {.is_stocks = route->action == Route::kStock};
    const Setting inner_calls(in_gems, true);
    return {route->served->run(call, registers, state_->device_type, made) ? std::move(route) : nullptr};
  }

  void call_stock(c10::DispatchKeySet keys, c10::Stack* stack) const {
    const c10::SafeKernelFunction& stock = *state_->stock;
    try {
      const Setting inner_calls(in_gems, true);
      return stock.callBoxed(op_, keys, stack);
    } catch (const c10::Error& error) {
      if (error.msg() != "SafeKernelFunction has been invalidated " + stock.debug()) throw;
    }
    // Whoever registered that kernel has taken it out. Python finds the one that lay beneath it.
    call_python(keys, stack, nullptr);
  }

  void call_python(c10::DispatchKeySet keys, c10::Stack* stack, const Call* missed) const {
    const Setting miss(pending, missed ? PendingMiss{state_.get(), missed} : PendingMiss{});
    python_.callBoxed(op_, keys, stack);
  }

  const std::shared_ptr<State> state_;
  const c10::OperatorHandle op_;
  const c10::SafeKernelFunction python_;
};

struct Handle {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  std::shared_ptr<State> state;
  TypedEntry typed_entry;
  std::optional<torch::Library> library;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" {

// Takes note of the stock kernel, so it comes before Python's is registered. `marks` has a digit for each
// parameter, as `marks_of` gives it.
Handle* gems_open(const char* name, const char* overload, const char* key_name, const char* marks,
                  const volatile int64_t* listeners) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto key = c10::parseDispatchKey(key_name);
  auto state = std::make_shared<State>();
  if (op.hasComputedKernelForDispatchKey(key)) state->stock = op.getComputedKernelForDispatchKey(key);
  state->device_type = c10::dispatchKeyToDeviceType(key);
  state->listeners = listeners;
  for (const auto& argument : op.schema().arguments()) {
    const int mark = *marks++ - '0';
    const bool may_be_on_host = mark & 1 && state->device_type != c10::kCPU;
    state->parameters.push_back({is_enumerated(argument), may_be_on_host, (mark & 2) != 0});
  }
  const auto typed_entry = find_typed_entry<Gate>(op.operator_name(), at::_ops::GemsOverloads());
  return new Handle{op, key, std::move(state), typed_entry, std::nullopt};
}

// Goes in front of the kernel that has been registered since.
void gems_register(Handle* handle, int64_t line) {
  Silence about_overriding;
  const c10::WarningUtils::WarningHandlerGuard quiet(&about_overriding);
  const auto& name = handle->op.operator_name();
  const auto python = handle->op.getComputedKernelForDispatchKey(handle->key);
  auto function = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Gate>(handle->state, handle->op, python));
  handle->typed_entry.add_to(function);
  handle->library.emplace(torch::Library::IMPL, std::string(*name.getNamespace()), handle->key, "gems' gate", line);
  handle->library->impl(c10::toString(name).c_str(), std::move(function));
}

void gems_unregister(Handle* handle) { handle->library.reset(); }

void gems_close(Handle* handle) { delete handle; }

void gems_reset(Handle* handle, bool is_enabled, size_t longest_list) {
  handle->state->longest_list = longest_list;
  handle->state->is_enabled = is_enabled;
  handle->state->cache.clear();
}

// Whether this thread has a miss at this gate, and read it as Python has.
bool gems_is_pending(Handle* handle, bool deterministic, int64_t default_dtype, bool allows_tf32,
                     const int64_t* inputs, int64_t count) {
  if (pending.state != handle->state.get()) return false;
  const Call& call = *pending.call;
  return call.signature[0] == deterministic && call.signature[1] == default_dtype &&
         call.allows_tf32 == allows_tf32 &&
         c10::IntArrayRef(call.inputs).equals({inputs, static_cast<size_t>(count)});
}

void gems_store_route(Handle* handle, const int64_t* words, bool is_template) {
  handle->state->cache.store(*pending.call, std::make_shared<Route>(Words(words)), is_template);
}

int64_t gems_entries(Handle* handle) { return handle->state->cache.size(); }

void gems_set_in_gems(bool value) { in_gems = value; }

bool gems_take_random(c10::GeneratorImpl* generator, uint64_t count, TakeState drivers, RandomState* state) {
  return state->take(*generator, count, drivers);
}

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
