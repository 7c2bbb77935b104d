// A typed entry in front of the gate, through which a planned call follows its route without being boxed.
//
// Boxing and unboxing cost several times the lookup, most of all in a model, where their code is out of the cache.
// torch has no public way to call a kept kernel unboxed, so this reads private members, and does nothing where
// they are missing. The build lists the overloads in GEMS_OVERLOADS; any other has only the boxed entry.
//
// What is here is compiled for each of some hundred C++ signatures, so it leaves all that it can to the gate.
#pragma once

#include <ATen/Operators.h>
#include <torch/library.h>

#include "route.h"

namespace at::_ops {
template <typename...>
struct GemsList {};
// Each is written as `struct name`, which declares one that this torch lacks.
using GemsOverloads = GemsList<GEMS_OVERLOADS>;
}  // namespace at::_ops

namespace gems {

struct ArgumentType {
  void (*digest)(Digest&, const void* value, Parameter);
  void (*read)(Call&, const void* value, Parameter);
  void (*box)(c10::Stack&, const void* value);
};

template <typename Value, typename Kept>
[[gnu::hot]] void read_as(Kept& kept, const void* value, Parameter parameter) {
  kept.read(*static_cast<const Value*>(value), parameter);
}

template <typename Value>
constexpr ArgumentType kTypeOf{
    read_as<Value, Digest>, read_as<Value, Call>,
    [](c10::Stack& stack, const void* value) { stack.push_back(c10::IValue(*static_cast<const Value*>(value))); }};

struct Argument {
  const void* value;
  const ArgumentType* type;

  void read(Call& call, Parameter parameter) const { type->read(call, value, parameter); }

  void read(Digest& digest, Parameter parameter) const {
    if (type == &kTypeOf<at::Tensor>) return read_as<at::Tensor>(digest, value, parameter);
    type->digest(digest, value, parameter);
  }
};

inline c10::Stack boxed(c10::ArrayRef<Argument> arguments) {
  c10::Stack stack;
  for (const Argument& argument : arguments) argument.type->box(stack, argument.value);
  return stack;
}

inline void unbox(c10::ArrayRef<c10::IValue> values, Tensors& results) {
  for (const c10::IValue& value : values) {
    value.isList() ? unbox(value.toListRef(), results)
                   : results.push_back(value.isNone() ? at::Tensor() : value.toTensor());
  }
}

// How a call's tensors become its C++ result. An overload that returns anything else has no typed entry.
template <typename Return>
struct Returned {};

template <>
struct Returned<void> {
  static void from(Tensors&, c10::ArrayRef<Argument>) {}
};

template <>
struct Returned<at::Tensor> {
  static at::Tensor from(Tensors& results, c10::ArrayRef<Argument>) { return take(results[0], {}); }
  static at::Tensor take(at::Tensor& result, c10::ArrayRef<Argument>) { return std::move(result); }
};

template <>
struct Returned<at::Tensor&> {
  static at::Tensor& from(Tensors& results, c10::ArrayRef<Argument> arguments) { return take(results[0], arguments); }

  // The argument that holds the result, since the reference must outlive the call.
  C10_NOINLINE static at::Tensor& take(at::Tensor& result, c10::ArrayRef<Argument> arguments) {
    for (const Argument& argument : arguments) {
      auto* const tensor = static_cast<at::Tensor*>(const_cast<void*>(argument.value));
      if (argument.type == &kTypeOf<at::Tensor> && tensor->is_same(result)) return *tensor;
    }
    TORCH_CHECK(false, "gems: a kernel returned a tensor that the call does not write");
  }
};

template <>
struct Returned<std::vector<at::Tensor>> {
  C10_NOINLINE static std::vector<at::Tensor> from(Tensors& results, c10::ArrayRef<Argument>) {
    return {std::make_move_iterator(results.begin()), std::make_move_iterator(results.end())};
  }
};

template <typename... Items>
  requires(std::is_same_v<std::remove_reference_t<Items>, at::Tensor> && ...)
struct Returned<std::tuple<Items...>> {
  static std::tuple<Items...> from(Tensors& results, c10::ArrayRef<Argument> arguments) {
    auto next = results.begin();
    return {Returned<Items>::take(*next++, arguments)...};
  }
};

template <typename Kept, typename Function>
concept HasKnownMembers = requires(const Kept& kept, Function& function) {
  kept.token_->isValid();
  kept.kernel_.boxed_kernel_func_.getFunctor();
  function.func_.unboxed_kernel_func_ = kept.kernel_.sym_unboxed_kernel_func_;
};

// A kernel that can be called with an overload's own C++ arguments.
struct Callee {
  void* function = nullptr;
  c10::OperatorKernel* functor = nullptr;
  bool takes_symbols = false;

  // It has no function if the kernel is only boxed, or its registration has ended.
  template <typename Kept>
  static Callee of(const Kept& kept) {
    if constexpr (HasKnownMembers<Kept, torch::CppFunction>) {
      if (kept.token_ && kept.token_->isValid()) {
        void* const symbolic = kept.kernel_.sym_unboxed_kernel_func_;
        return {symbolic ? symbolic : kept.kernel_.unboxed_kernel_func_, kept.kernel_.boxed_kernel_func_.getFunctor(),
                symbolic != nullptr};
      }
    }
    return {};
  }
};

template <typename Gate, typename Signature>
struct Unboxed;

template <typename Gate, typename Return, typename... Args>
struct Unboxed<Gate, Return(Args...)> {
  static constexpr bool kIsSymbolic = std::disjunction_v<c10::has_symint<Args>...>;
  static constexpr bool kIsPossible = requires { &Returned<Return>::from; };

  static Return call(c10::OperatorKernel* functor, c10::DispatchKeySet keys, Args... args) {
    const std::array<Argument, sizeof...(Args)> arguments{Argument{&args, &kTypeOf<std::decay_t<Args>>}...};
    typename Gate::Turn turn(*static_cast<Gate*>(functor), keys, arguments);
    const Callee& stock = turn.stock;
    if (!stock.function) return Returned<Return>::from(turn.results, arguments);
    if (kIsSymbolic && !stock.takes_symbols) {
      return c10::callUnboxedKernelFunction<Return, typename c10::remove_symint<Args>::type...>(
          stock.function, stock.functor, keys, c10::unpackSymInt<Args>(args)...);
    }
    return c10::callUnboxedKernelFunction<Return, Args...>(stock.function, stock.functor, keys,
                                                           std::forward<Args>(args)...);
  }
};

struct TypedEntry {
  void* call = nullptr;
  bool is_symbolic = false;

  template <typename Function>
  void add_to(Function& function) const {
    if constexpr (HasKnownMembers<c10::SafeKernelFunction, Function>) {
      (is_symbolic ? function.func_.sym_unboxed_kernel_func_ : function.func_.unboxed_kernel_func_) = call;
    }
  }
};

template <typename Gate, typename Signature>
TypedEntry typed_entry() {
  using Typed = Unboxed<Gate, Signature>;
  if constexpr (Typed::kIsPossible) return {reinterpret_cast<void*>(&Typed::call), Typed::kIsSymbolic};
  return {};
}

struct Listed {
  const char *name = nullptr, *overload = nullptr;
  TypedEntry (*entry)() = nullptr;
};

template <typename Gate, typename Overload>
consteval Listed listed() {
  if constexpr (requires { typename Overload::schema; }) {
    return {Overload::name, Overload::overload_name, typed_entry<Gate, typename Overload::schema>};
  }
  return {};
}

// An empty one if the build has none for this overload.
template <typename Gate, typename... Overloads>
TypedEntry find_typed_entry(const c10::OperatorName& name, at::_ops::GemsList<Overloads...>) {
  static constexpr Listed kAll[] = {listed<Gate, Overloads>()...};
  for (const Listed& each : kAll) {
    if (each.entry && name.name == each.name && name.overload_name == each.overload) return each.entry();
  }
  return {};
}

}  // namespace gems
