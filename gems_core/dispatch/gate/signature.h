// A call, read as planning/calls.py reads it. The signature tells apart at least what Python's does.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bit>

#include "words.h"

namespace gems {

using Arguments = c10::ArrayRef<c10::IValue>;

// What an argument's value does not show.
struct Parameter {
  bool is_enumerated;  // A dtype, a layout or a memory format, which a stack holds as an integer.
  bool may_be_on_host;
};

inline bool is_enumerated(const c10::Argument& argument) {
  auto type = argument.real_type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  const auto kind = type->kind();
  return kind == c10::TypeKind::ScalarTypeType || kind == c10::TypeKind::LayoutType ||
         kind == c10::TypeKind::MemoryFormatType;
}

// Later releases of torch have no names.
template <typename Tensor>
bool has_names(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

class Call {
 public:
  Numbers signature, inputs;
  c10::SmallVector<const at::Tensor*, 8> tensors;  // By slot.
  bool is_readable = true;                         // Otherwise only Python can judge an argument.
  bool is_named = false;                           // Python can neither take such a tensor nor return one.

  // The arguments are then `read` in turn, and the call is `finish`ed.
  Call() {
    signature.append({at::globalContext().deterministicAlgorithms(),
                      static_cast<int64_t>(c10::get_default_dtype_as_scalartype())});
  }

  Call(Arguments args, const std::vector<Parameter>& parameters, c10::DeviceType device_type) : Call() {
    for (size_t i = 0; i < args.size(); ++i) read(args[i], parameters[i]);
    finish(device_type);
  }

  void finish(c10::DeviceType device_type) {
    if (tensors.empty() && device_type != c10::kCPU) {
      signature.push_back(c10::impl::getDeviceGuardImpl(device_type)->getDevice().index());
    }
  }

  // An unboxed argument reads as its boxed form does.
  template <typename Value>
  void read(const Value& value, Parameter parameter) {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      read_tensor(value, parameter.may_be_on_host);
    } else if constexpr (std::is_same_v<Value, c10::SymInt>) {
      const auto number = value.maybe_as_int();
      number ? read_number(*number) : void(is_readable = false);
    } else if constexpr (std::is_same_v<Value, c10::Scalar>) {
      const bool is_plain = !value.isSymbolic() && value.type() != at::kUInt64;
      is_plain ? read_number(value) : void(is_readable = false);
    } else if constexpr (std::is_arithmetic_v<Value>) {
      read_number(value);
    } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
      read_text(value);
    } else if constexpr (std::is_same_v<Value, c10::List<std::optional<at::Tensor>>>) {
      read(c10::IValue(value), parameter);  // It holds boxed items already.
    } else if constexpr (requires { value.has_value(); }) {
      value.has_value() ? read(*value, parameter) : signature.push_back(kNone);
    } else if constexpr (requires { value.size(); }) {
      signature.append({kList, static_cast<int64_t>(value.size())});
      for (const auto& item : value) read(item, parameter);
    } else {
      read(c10::IValue(value), parameter);
    }
  }

  void read(const c10::IValue& value, Parameter parameter) {
    if (value.isTensor()) {
      read_tensor(value.toTensor(), parameter.may_be_on_host);
    } else if (value.isNone()) {
      signature.push_back(kNone);
    } else if (value.isInt() && parameter.is_enumerated) {
      signature.append({kEnumerated, value.toInt()});
    } else if (value.isInt() || value.isDouble() || value.isBool() || value.isComplexDouble()) {
      read_number(value.toScalar());
    } else if (value.isList()) {
      signature.append({kList, static_cast<int64_t>(value.toListRef().size())});
      for (const auto& item : value.toListRef()) read(item, parameter);
    } else if (value.isString()) {
      read_text(value.toStringRef());
    } else if (value.isDevice()) {
      signature.append({kDevice, static_cast<int64_t>(value.toDevice().type()), value.toDevice().index()});
    } else {
      is_readable = false;
    }
  }

 private:
  enum Kind { kNone, kInt, kFloat, kBool, kComplex, kEnumerated, kDevice, kText, kList, kHost, kTensor };
  static constexpr uintptr_t kMaxAlignment = 16;

  void read_text(std::string_view text) {
    signature.append({kText, static_cast<int64_t>(text.size())});
    signature.append(text.begin(), text.end());
  }

  void read_number(const c10::Scalar& number) {
    if (number.isBoolean()) {
      signature.append({kBool, number.toBool()});
    } else if (number.isComplex()) {
      const auto parts = number.toComplexDouble();
      signature.append({kComplex, std::bit_cast<int64_t>(parts.real()), std::bit_cast<int64_t>(parts.imag())});
    } else {
      signature.push_back(number.isFloatingPoint() ? kFloat : kInt);
      inputs.push_back(number.isFloatingPoint() ? std::bit_cast<int64_t>(number.toDouble()) : number.toLong());
    }
  }

  void read_tensor(const at::Tensor& tensor, bool may_be_on_host) {
    if (!tensor.defined()) return signature.push_back(kNone);
    const auto keys = tensor.key_set();
    is_named |= has_names(tensor);
    if (!keys.has(c10::DispatchKey::Dense) || keys.has(c10::DispatchKey::Python) || !tensor.has_storage()) {
      is_readable = false;
      return;
    }
    is_readable &= tensor.storage().data() || !tensor.numel();  // Its storage may have been freed.
    const auto dtype = tensor.scalar_type();
    const bool is_wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    if (is_wrapped || (may_be_on_host && tensor.is_cpu() && tensor.dim() == 0)) {
      signature.append({kHost, is_wrapped, static_cast<int64_t>(dtype)});
      is_readable &= dtype != at::kUInt64;  // It may not fit in an input.
      if (is_readable) read_number(tensor.item());
      return;
    }
    if (!is_readable) return;
    const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) | kMaxAlignment;
    const int64_t traits = kTensor | static_cast<int64_t>(dtype) << 8 | (address & -address) << 16 |
                           tensor.dim() << 24 | int64_t{tensor.get_device() + 1} << 40;
    signature.append({traits, std::bit_cast<int64_t>(keys.raw_repr())});
    inputs.append(tensor.sizes().begin(), tensor.sizes().end());
    inputs.append(tensor.strides().begin(), tensor.strides().end());
    tensors.push_back(&tensor);
  }
};

}  // namespace gems
