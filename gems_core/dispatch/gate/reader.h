// Reading a call, as planning/calls.py reads it. Its signature tells apart at least what Python's does.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bit>

namespace gems {

using Arguments = c10::ArrayRef<c10::IValue>;

// What an argument's value does not show.
struct Parameter {
  bool is_enumerated;  // A dtype, a layout or a memory format, which a stack holds as an integer.
  bool may_be_on_host;
  bool reads_tf32_flag;  // If it is a float32 tensor, the flag is part of the signature.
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

// torch 2.9 names each precision by a string.
template <typename Precision, typename Backend, typename Op>
[[gnu::noinline]] bool is_tf32(Precision (at::Context::*precision)(Backend, Op) const) {
  if constexpr (std::is_enum_v<Precision>) {
    return (at::globalContext().*precision)(Backend::CUDA, Op::MATMUL) == Precision::TF32;
  } else {
    return (at::globalContext().*precision)("cuda", "matmul") == "tf32";
  }
}

// It hands the numbers of a call to `Kept`, which derives from it.
template <typename Kept>
class Reader {
 public:
  bool is_readable = true;  // Otherwise only Python can judge an argument.
  bool is_named = false;    // Python can neither take such a tensor nor return one.
  bool allows_tf32 = false;
  size_t longest_list = 0;

  // Each of `arguments` is boxed, or can `read` itself.
  template <typename Value>
  void read_all(c10::ArrayRef<Value> arguments, const Parameter* parameter, c10::DeviceType device_type) {
    add(at::globalContext().deterministicAlgorithms(), c10::get_default_dtype_as_scalartype());
    for (const Value& argument : arguments) {
      if constexpr (std::is_same_v<Value, c10::IValue>) {
        read(argument, *parameter++);
      } else {
        argument.read(self(), *parameter++);
      }
    }
    if (!has_tensor_ && device_type != c10::kCPU) {
      add(c10::impl::getDeviceGuardImpl(device_type)->getDevice().index());
    }
  }

  // An unboxed argument reads as its boxed form does.
  template <typename Value>
  void read(const Value& value, Parameter parameter) {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      read_tensor(value, parameter);
    } else if constexpr (std::is_same_v<Value, c10::SymInt>) {
      const auto number = value.maybe_as_int();
      number ? read_number(*number) : void(is_readable = false);
    } else if constexpr (std::is_same_v<Value, c10::Scalar>) {
      const bool is_plain = !value.isSymbolic() && value.type() != at::kUInt64;
      is_plain ? read_number(value) : void(is_readable = false);
    } else if constexpr (std::is_arithmetic_v<Value>) {
      read_number(value);
    } else if constexpr (std::is_enum_v<Value>) {
      parameter.is_enumerated ? add(kEnumerated, value) : read(c10::IValue(value), parameter);
    } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
      read_text(value);
    } else if constexpr (std::is_same_v<Value, c10::List<std::optional<at::Tensor>>>) {
      read(c10::IValue(value), parameter);  // It holds boxed items already.
    } else if constexpr (requires { value.has_value(); }) {
      value.has_value() ? read(*value, parameter) : add(kNone);
    } else if constexpr (requires { value.size(); }) {
      begin_list(value.size());
      for (const auto& item : value) read(item, parameter);
    } else {
      read(c10::IValue(value), parameter);
    }
  }

  C10_NOINLINE void read(const c10::IValue& value, Parameter parameter) {
    if (value.isTensor()) {
      read_tensor(value.toTensor(), parameter);
    } else if (value.isNone()) {
      add(kNone);
    } else if (value.isInt() && parameter.is_enumerated) {
      add(kEnumerated, value.toInt());
    } else if (value.isInt() || value.isDouble() || value.isBool() || value.isComplexDouble()) {
      read_number(value.toScalar());
    } else if (value.isList()) {
      begin_list(value.toListRef().size());
      for (const auto& item : value.toListRef()) read(item, parameter);
    } else if (value.isString()) {
      read_text(value.toStringRef());
    } else if (value.isDevice()) {
      add(kDevice, value.toDevice().type(), value.toDevice().index());
    } else if (value.isGenerator()) {
      add(kGenerator);
    } else {
      is_readable = false;
    }
  }

 private:
  enum Kind { kNone, kInt, kFloat, kBool, kComplex, kEnumerated, kDevice, kText, kList, kHost, kGenerator, kTensor };
  static constexpr uintptr_t kMaxAlignment = 16;
  bool has_tensor_ = false;

  Kept& self() { return static_cast<Kept&>(*this); }

  template <typename... Items>
  C10_ALWAYS_INLINE void add(Items... items) {
    self().add_to_signature(static_cast<int64_t>(items)...);
  }

  // `item` is an operator, and would cost a small call more than all the rest of the gate.
  [[gnu::noinline, gnu::hot]] static c10::Scalar number_in(const at::Tensor& tensor) {
    const bool is_lazy = tensor.is_neg() || tensor._is_zerotensor();
    const void* const data = tensor.is_cpu() && !is_lazy ? tensor.const_data_ptr() : nullptr;
    if (data && tensor.scalar_type() == at::kDouble) return *static_cast<const double*>(data);
    if (data && tensor.scalar_type() == at::kFloat) return *static_cast<const float*>(data);
    if (data && tensor.scalar_type() == at::kLong) return *static_cast<const int64_t*>(data);
    return tensor.item();
  }

  void begin_list(size_t length) {
    add(kList, length);
    longest_list = std::max(longest_list, length);
  }

  void read_text(std::string_view text) {
    add(kText, text.size());
    for (const char letter : text) add(letter);
  }

  [[gnu::noinline, gnu::hot, gnu::flatten]] void read_number(const c10::Scalar& number) {
    if (number.isBoolean()) {
      add(kBool, number.toBool());
    } else if (number.isComplex()) {
      const auto parts = number.toComplexDouble();
      add(kComplex, std::bit_cast<int64_t>(parts.real()), std::bit_cast<int64_t>(parts.imag()));
    } else {
      add(number.isFloatingPoint() ? kFloat : kInt);
      self().add_input(number.isFloatingPoint() ? std::bit_cast<int64_t>(number.toDouble()) : number.toLong());
    }
  }

  [[gnu::noinline, gnu::hot, gnu::flatten]] void read_tensor(const at::Tensor& tensor, Parameter parameter) {
    if (!tensor.defined()) return add(kNone);
    const auto keys = tensor.key_set();
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    is_named |= has_names(tensor);
    if (!keys.has(c10::DispatchKey::Dense) || keys.has(c10::DispatchKey::Python) || !storage) {
      is_readable = false;
      return;
    }
    const auto base = reinterpret_cast<uintptr_t>(storage.data());
    is_readable &= base || !tensor.numel();  // Its storage may have been freed.
    const auto dtype = tensor.scalar_type();
    const bool is_wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    if (is_wrapped || (parameter.may_be_on_host && tensor.is_cpu() && tensor.dim() == 0)) {
      add(kHost, is_wrapped, dtype);
      is_readable &= dtype != at::kUInt64;  // It may not fit in an input.
      if (is_readable) read_number(number_in(tensor));
      return;
    }
    if (!is_readable) return;
    const auto address = (base + tensor.storage_offset() * tensor.itemsize()) | kMaxAlignment;
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t traits = kTensor | static_cast<int64_t>(dtype) << 8 | (address & -address) << 16 |
                           sizes.size() << 24 | int64_t{tensor.get_device() + 1} << 40;
    add(traits, keys.raw_repr());
    if (parameter.reads_tf32_flag && dtype == at::kFloat) {
      add(allows_tf32 = is_tf32(&at::Context::float32Precision));
    }
    self().add_layout(tensor, sizes, strides);
    has_tensor_ = true;
  }
};

}  // namespace gems
