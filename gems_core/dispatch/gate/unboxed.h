// A typed entry in front of the gate, through which a planned call follows its route without being boxed.
//
// Boxing and unboxing cost several times the lookup, most of all in a model, where their code is out of the cache.
// torch has no public way to call a kept kernel unboxed, so this reads private members, and does nothing where
// they are missing. The build lists the overloads in GEMS_OVERLOADS; any other has only the boxed entry.
#pragma once

#include <ATen/Operators.h>
#include <torch/library.h>

#include "route.h"

namespace at::_ops {
using GemsOverloads = ::std::tuple<GEMS_OVERLOADS>;
}

namespace gems {

template <typename Kept, typename Function>
concept HasKnownMembers = requires(const Kept& kept, Function& function) {
  kept.token_->isValid();
  function.func_ = kept.kernel_;
  function.func_.unboxed_kernel_func_ = function.func_.sym_unboxed_kernel_func_;
};

template <typename Gate, typename Kept, typename Signature>
struct Unboxed;

template <typename Gate, typename Kept, typename Return, typename... Args>
struct Unboxed<Gate, Kept, Return(Args...)> {
  static Return call(c10::OperatorKernel* functor, c10::DispatchKeySet keys, Args... args) {
    Gate* const gate = static_cast<Gate*>(functor);
    const Kept* const stock = gate->stock();
    const bool passes_on = gate->passes_all_on();
    Call call;
    Registers registers;
    const bool may_route = !passes_on && gate->read(call, args...);
    const bool was_stocks = may_route && gate->cache().was_left_to_stock(call);
    const auto route = may_route && !was_stocks ? gate->cache().find(call, registers) : nullptr;
    const bool is_stocks = passes_on || was_stocks || (route && route->action == Route::kStock);
    if (is_stocks && stock && stock->token_ && stock->token_->isValid()) {
      const auto inner_calls = Gate::unobserved();
      const c10::OperatorHandle op = gate->op();
      return stock->kernel_.template call<Return, Args...>(op, keys, std::forward<Args>(args)...);
    }
    const auto alive = c10::intrusive_ptr<Gate>::reclaim_copy(gate);  // The call may take it out.
    if constexpr (std::is_same_v<std::decay_t<Return>, at::Tensor>) {
      const auto inner_calls = Gate::unobserved();
      Tensors made;
      if (route && route->served && route->served->run(call, registers, gate->device_type(), made)) {
        // A reference is to one of the call's own tensors, which were read in place.
        return const_cast<at::Tensor&>(route->served->only_result(registers, call, made));
      }
    }
    return gate->boxed().template call<Return, Args...>(gate->op(), keys, std::forward<Args>(args)...);
  }

  template <typename Function>
  static void add_to(Function& function) {
    constexpr bool kIsSymbolic = std::disjunction_v<c10::has_symint<Args>...>;
    (kIsSymbolic ? function.func_.sym_unboxed_kernel_func_ : function.func_.unboxed_kernel_func_) =
        reinterpret_cast<void*>(&call);
  }
};

template <typename Gate, typename Kept = c10::SafeKernelFunction, typename Function, typename... Overloads>
void add_unboxed_entry(Function& function, const c10::OperatorName& name, std::tuple<Overloads...>*) {
  if constexpr (HasKnownMembers<Kept, Function>) {
    const struct Listed {
      const char *name, *overload;
      void (*add_to)(Function&);
    } entries[] = {
        {Overloads::name, Overloads::overload_name, Unboxed<Gate, Kept, typename Overloads::schema>::add_to}...};
    for (const auto& entry : entries) {
      if (name.name == entry.name && name.overload_name == entry.overload) entry.add_to(function);
    }
  }
}

}  // namespace gems
