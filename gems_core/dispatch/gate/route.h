// What a route does, as planning/routes.py does it: check for overlap, allocate, take the steps, return.
#pragma once

#include <ATen/core/stack.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/sort.h>
#include <c10/core/DeviceGuard.h>

#include "program.h"
#include "random.h"
#include "signature.h"

namespace gems {

using Tensors = c10::SmallVector<at::Tensor, 4>;

class Allocation {
 public:
  explicit Allocation(Words& words)
      : dtype_(static_cast<at::ScalarType>(words.one())),
        shape_(words),
        strides_(words),
        fill_(words.one()),
        parts_(words) {}

  at::Tensor operator()(const Registers& registers, c10::Device device) const {
    // Straight to the device's kernel, as stock's operators allocate.
    const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype_, at::kStrided, device));
    const Numbers shape = shape_(registers), strides = strides_(registers);
    auto tensor = at::_ops::empty_strided::redispatch(
        keys, c10::fromIntArrayRefSlow(shape), c10::fromIntArrayRefSlow(strides), dtype_, at::kStrided, device, {});
    if (fill_ == kNoFill) return tensor;
    const Numbers parts = parts_(registers);
    if (fill_ == kInt) return tensor.fill_(parts[0]);
    if (fill_ == kFloat) return tensor.fill_(as_float(parts[0]));
    return tensor.fill_(c10::complex<double>(as_float(parts[0]), as_float(parts[1])));
  }

 private:
  enum Fill { kNoFill, kInt, kFloat, kComplex };
  at::ScalarType dtype_;
  Values shape_, strides_;
  int64_t fill_;
  Values parts_;
};

class Step {
 public:
  explicit Step(Words& words) : sorts_(words.one()), values_(words) {
    if (sorts_) return;
    launch_ = reinterpret_cast<Launch>(words.one());
    handle_ = words.numbers();
    pointers_ = words.items<Pointer>();
    state_words_ = words.items<StateWord>();
  }

  // The driver's status, 0 for success.
  int operator()(const Registers& registers, const Numbers& addresses, const Tensors& made, const RandomState& random,
                 int device) const {
    Numbers numbers = values_(registers);
    if (sorts_) return sort(numbers, made.back()), 0;
    const int64_t* const grid = numbers.data();
    int64_t* const words = numbers.data() + 3;
    for (const auto& pointer : pointers_) words[pointer.position] += addresses[pointer.slot];
    for (const auto& each : state_words_) words[each.position] = random.word(each.number);
    return grid[0] && grid[1] && grid[2] ? launch_(handle_.data(), device, grid, words, numbers.size() - 3) : 0;
  }

 private:
  using Launch = int (*)(const int64_t* handle, int device, const int64_t* grid, int64_t* words, size_t count);

  struct Pointer {
    int64_t position, slot;  // That word holds an offset into that slot's tensor.
    explicit Pointer(Words& words) : position(words.one()), slot(words.one()) {}
  };

  struct StateWord {
    int64_t position, number;
    explicit StateWord(Words& words) : position(words.one()), number(words.one()) {}
  };

  // The keys, the sorted keys and the order each have an offset, a length and a dtype.
  static void sort(const Numbers& places, const at::Tensor& scratch) {
    const auto part = [&](int first) {
      const auto dtype = static_cast<at::ScalarType>(places[first + 2]);
      return scratch.narrow(0, places[first], places[first + 1] * c10::elementSize(dtype)).view(dtype);
    };
    auto sorted = part(3), order = part(6);
    at::sort_out(sorted, order, part(0), /*stable=*/std::optional(true), /*dim=*/0, /*descending=*/false);
  }

  bool sorts_;
  Values values_;
  Launch launch_ = nullptr;
  std::vector<int64_t> handle_;
  std::vector<Pointer> pointers_;
  std::vector<StateWord> state_words_;
};

class Result {
 public:
  explicit Result(Words& words) : kind_(words.one()) {
    if (kind_ == kList) items_ = words.items<Result>();
    if (kind_ == kTensor || kind_ == kInteger) number_.emplace(words);
  }

  c10::IValue operator()(const Registers& registers, const Call& call, const Tensors& made) const {
    if (kind_ == kList) {
      c10::List<at::Tensor> list;
      for (const auto& item : items_) list.push_back(item(registers, call, made).toTensor());
      return list;
    }
    if (!number_) return kind_ == kNone ? c10::IValue() : c10::IValue(at::Tensor());
    return kind_ == kInteger ? c10::IValue((*number_)(registers)) : c10::IValue(tensor(registers, call, made));
  }

  // For a result that is a tensor, defined or not, or a list of them.
  void append_to(Tensors& results, const Registers& registers, const Call& call, const Tensors& made) const {
    for (const auto& item : items_) item.append_to(results, registers, call, made);
    if (kind_ != kList) results.push_back(number_ ? tensor(registers, call, made) : at::Tensor());
  }

 private:
  const at::Tensor& tensor(const Registers& registers, const Call& call, const Tensors& made) const {
    const size_t slot = (*number_)(registers), own = call.tensors.size();
    return slot < own ? *call.tensors[slot] : made[slot - own];
  }

  enum Kind { kTensor, kList, kInteger, kUndefined, kNone };
  int64_t kind_;
  std::optional<Value> number_;
  std::vector<Result> items_;
};

class Served {
 public:
  explicit Served(Words& words)
      : device_(words.one()),
        tensors_(words.one()),
        can_start_again_(words.one()),
        allows_exact_alias_(words.one()),
        bumps_versions_(words.one()),
        generator_(reinterpret_cast<c10::GeneratorImpl*>(words.one())),
        take_state_(reinterpret_cast<TakeState>(words.one())),
        random_offset_(words),
        written_(words.numbers()),
        spans_(words),
        allocations_(words.items<Allocation>()),
        steps_(words.items<Step>()),
        results_(words.items<Result>()) {}

  // `made` receives the allocations. False if Python should take the call from its start.
  C10_NOINLINE bool run(const Call& call, const Registers& registers, c10::DeviceType type, Tensors& made) const {
    if (call.tensors.size() != tensors_) return false;
    // This ends any sharing until written, which is no overlap.
    for (const int64_t slot : written_) call.tensors[slot]->mutable_data_ptr();
    Numbers addresses;
    for (const auto* tensor : call.tensors) addresses.push_back(address(*tensor));
    if (overlaps(call, addresses, spans_(registers))) return false;

    const c10::Device device(type, device_);
    const c10::DeviceGuard guard(device);
    bool has_begun = false;
    try {
      for (const auto& allocation : allocations_) {
        made.push_back(allocation(registers, device));
        addresses.push_back(address(made.back()));
      }
      RandomState random;
      if (generator_ && !random.take(*generator_, random_offset_(registers), take_state_)) return false;
      for (const auto& step : steps_) {
        const int status = step(registers, addresses, made, random, device_);
        // A thread that has not used the device yet may need setting up, which Python's launch does.
        if (status && !has_begun) {
          if (generator_) random.give_back(*generator_, random_offset_(registers));
          return false;
        }
        TORCH_CHECK(!status, "gems: a kernel failed to launch, with the driver's status ", status);
        has_begun = true;
      }
    } catch (const c10::OutOfMemoryError&) {
      if (has_begun && !can_start_again_) throw;
      return false;
    }
    if (bumps_versions_) {
      for (const int64_t slot : written_) call.tensors[slot]->unsafeGetTensorImpl()->bump_version();
    }
    return true;
  }

  void append_results(Tensors& results, const Registers& registers, const Call& call, const Tensors& made) const {
    for (const auto& result : results_) result.append_to(results, registers, call, made);
  }

  void replace_arguments(c10::Stack& stack, size_t arguments, const Registers& registers, const Call& call,
                         const Tensors& made) const {
    c10::SmallVector<c10::IValue, 4> results;
    for (const auto& result : results_) results.push_back(result(registers, call, made));
    torch::jit::drop(stack, arguments);
    for (auto& result : results) stack.push_back(std::move(result));
  }

 private:
  static int64_t address(const at::Tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.const_data_ptr()); }

  bool overlaps(const Call& call, const Numbers& addresses, const Numbers& spans) const {
    for (const size_t slot : written_) {
      for (size_t other = 0; other < tensors_ && spans[slot]; ++other) {
        const int64_t distance = addresses[other] - addresses[slot];
        const bool meets = other != slot && spans[other] && -spans[other] < distance && distance < spans[slot];
        if (meets && (distance || !may_alias(call, slot, other))) return true;
      }
    }
    return false;
  }

  bool may_alias(const Call& call, size_t written, size_t other) const {
    const at::Tensor &first = *call.tensors[written], &second = *call.tensors[other];
    return allows_exact_alias_ && std::count(written_.begin(), written_.end(), other) == 0 &&
           first.sizes() == second.sizes() && first.strides() == second.strides() &&
           first.itemsize() == second.itemsize();
  }

  int device_;
  size_t tensors_;
  bool can_start_again_, allows_exact_alias_, bumps_versions_;
  c10::GeneratorImpl* generator_;  // The device's own, if the call draws.
  TakeState take_state_;
  Value random_offset_;
  std::vector<int64_t> written_;
  Values spans_;
  std::vector<Allocation> allocations_;
  std::vector<Step> steps_;
  std::vector<Result> results_;
};

struct Route {
  enum Action { kPython, kStock, kServe };
  Program program;
  int64_t action;
  std::optional<Served> served;

  explicit Route(Words words) : program(words), action(words.one()) {
    if (action == kServe) served.emplace(words);
  }
};

}  // namespace gems
