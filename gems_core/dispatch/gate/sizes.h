// How large a call is. Each measure has a twin of the same name in operators/registry.py.
#pragma once

#include <ATen/core/ivalue.h>

#include <cmath>
#include <string_view>

namespace gems {

using Arguments = c10::ArrayRef<c10::IValue>;
// A double, since the product of an invalid call's sizes can pass any integer.
using Measure = double (*)(Arguments);

constexpr double kSeveralPasses = 1024;

inline bool is_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

inline double elements(const c10::IValue& value) {
  return is_tensor(value) ? value.toTensor().numel() : 0;
}

inline double integer(const c10::IValue& value) {
  return value.isInt() ? value.toInt() : NAN;  // A symbolic size is never small.
}

inline double product(const c10::IValue& list) {
  double result = 1;
  for (const auto& item : list.toListRef()) result *= integer(item);
  return result;
}

inline double slices(const c10::IValue& input, int64_t dim, const c10::IValue& index) {
  const int64_t rank = is_tensor(input) ? input.toTensor().dim() : 0;
  const int64_t extent = -rank <= dim && dim < rank ? input.toTensor().size(dim) : 1;
  return elements(input) / (extent ? extent : 1) * elements(index);
}

inline double of_expansion(Arguments args) {
  bool keeps_a_size = false;
  for (const auto& size : args[1].toListRef()) keeps_a_size |= integer(size) == -1;
  return std::abs(product(args[1])) * (keeps_a_size ? elements(args[0]) : 1);
}

inline double of_roll(Arguments args) {
  return elements(args[0]) * (args[1].toListRef().size() > 1 ? kSeveralPasses : 1);
}

inline double of_indexed(Arguments args) {
  int64_t dim = 0;
  for (const auto& index : args[1].toListRef()) {
    if (is_tensor(index)) return slices(args[0], dim, index);
    ++dim;
  }
  return 0;
}

inline double of_put(Arguments args) {
  return of_indexed(args) * (args[3].toBool() ? kSeveralPasses : 1);
}

inline Measure measure_named(std::string_view name) {
  if (name == "_of_input") return [](Arguments args) { return elements(args[0]); };
  if (name == "_of_index") return [](Arguments args) { return elements(args[2]); };
  if (name == "_of_source") return [](Arguments args) { return elements(args[3]); };
  if (name == "_of_repeats") return [](Arguments args) { return elements(args[0]) * product(args[1]); };
  if (name == "_of_slices") return [](Arguments args) { return slices(args[0], args[1].toInt(), args[2]); };
  if (name == "_of_expansion") return of_expansion;
  if (name == "_of_roll") return of_roll;
  if (name == "_of_indexed") return of_indexed;
  if (name == "_of_put") return of_put;
  return nullptr;
}

}  // namespace gems
