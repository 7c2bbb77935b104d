// A call's arguments as a cache key. It tells apart at least what `arguments.signature` does.
#pragma once

#include <ATen/Context.h>

#include <bit>

#include "sizes.h"

namespace gems {

using Key = c10::SmallVector<int64_t, 64>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(key.data()), key.size_in_bytes()});
  }
};

constexpr uintptr_t kMaxAlignment = 16;

class Signature {
 public:
  Key key;
  c10::SmallVector<const at::Tensor*, 6> tensors;  // By slot.

  // False if an argument is of a kind that only Python can judge.
  bool read(Arguments args) {
    key.push_back(at::globalContext().deterministicAlgorithms());
    return add_all(args) && !tensors.empty();
  }

 private:
  enum Kind { kNone, kInt, kBool, kDouble, kComplex, kText, kList, kTensor };

  bool add_all(Arguments values) {
    return std::all_of(values.begin(), values.end(), [this](const auto& value) { return add(value); });
  }

  bool add(const c10::IValue& value) {
    if (is_tensor(value)) return add_tensor(value.toTensor());
    if (value.isInt()) {
      key.append({kInt, value.toInt()});
    } else if (value.isNone() || value.isTensor()) {
      key.push_back(kNone);
    } else if (value.isBool()) {
      key.append({kBool, value.toBool()});
    } else if (value.isDouble()) {
      key.append({kDouble, std::bit_cast<int64_t>(value.toDouble())});
    } else if (value.isComplexDouble()) {
      const auto number = value.toComplexDouble();
      key.append({kComplex, std::bit_cast<int64_t>(number.real()), std::bit_cast<int64_t>(number.imag())});
    } else if (value.isString()) {
      const auto& text = value.toStringRef();
      key.append({kText, static_cast<int64_t>(text.size())});
      key.append(text.begin(), text.end());
    } else if (value.isList()) {
      key.append({kList, static_cast<int64_t>(value.toListRef().size())});
      return add_all(value.toListRef());
    } else {
      return false;
    }
    return true;
  }

  bool add_tensor(const at::Tensor& tensor) {
    const auto keys = tensor.key_set();
    if (!keys.has(c10::DispatchKey::Dense) || keys.has(c10::DispatchKey::Python) || !tensor.has_storage()) {
      return false;
    }
    const auto* data = static_cast<const uint8_t*>(tensor.data_ptr());
    const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    key.append({kTensor, std::bit_cast<int64_t>(keys.raw_repr()), static_cast<int64_t>(tensor.scalar_type())});
    key.append({tensor.get_device(), wrapped, tensor.dim()});
    key.append(tensor.sizes().begin(), tensor.sizes().end());
    key.append(tensor.strides().begin(), tensor.strides().end());
    const bool beside_a_device = tensor.is_cpu() && !tensors.empty() && !tensors[0]->is_cpu();
    if (tensor.dim() == 0 && data && (wrapped || beside_a_device)) {
      key.append(data, data + tensor.element_size());  // A plan holds a host scalar's value.
    } else {
      key.push_back(reinterpret_cast<uintptr_t>(data) % kMaxAlignment);
      tensors.push_back(&tensor);
    }
    return true;
  }
};

}  // namespace gems
