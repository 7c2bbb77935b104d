// A template's guards and arithmetic. symbolic/instructions.py says what each operation means.
#pragma once

#include <c10/core/Scalar.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "words.h"

namespace gems {

// The inputs, then the constants, then a result for each instruction. A float is held as its bits.
using Registers = c10::SmallVector<int64_t, 512>;

enum class Operation : int64_t {
  kGuard, kAdd, kSub, kMul, kFloorDiv, kMod, kLeftShift, kRightShift, kAnd, kOr, kXor, kLess, kLessOrEqual,
  kEqual, kGcd, kAbs, kBitLength, kCast, kToFloat, kFromBits, kFloatAdd, kFloatSub, kFloatMul, kFloatDiv,
  kFloatLess, kFloatLessOrEqual, kFloatEqual, kFloatNeg, kFloatAbs, kFloatFloor, kFloatCast, kFloatBits,
  kFloatSingleBits,
};

inline double as_float(int64_t bits) { return std::bit_cast<double>(bits); }

template <typename Element>
int64_t first_word(const Element& element) {
  static_assert(std::endian::native == std::endian::little);
  constexpr int kBytes = std::min(sizeof(Element), sizeof(int64_t)), kSpare = 64 - 8 * kBytes;
  int64_t word = 0;
  std::memcpy(&word, &element, kBytes);
  return word << kSpare >> kSpare;
}

inline bool cast(const c10::Scalar& value, int64_t dtype, int64_t& result) try {
  switch (static_cast<c10::ScalarType>(dtype)) {
#define GEMS_CAST(Element, Name)              \
  case c10::ScalarType::Name:                 \
    result = first_word(value.to<Element>()); \
    return true;
    AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(GEMS_CAST)
#undef GEMS_CAST
    default:
      return false;
  }
} catch (const std::exception&) {
  return false;
}

// False where Python would raise, or would give an integer that 64 bits cannot hold.
inline bool compute(Operation operation, int64_t a, int64_t b, int64_t& result) {
  const auto whole = [&](int64_t value) { return result = value, true; };
  const auto real = [&](double value) { return whole(std::bit_cast<int64_t>(value)); };
  const double x = as_float(a), y = as_float(b);
  switch (operation) {
    case Operation::kGuard: return a == b && whole(a);
    case Operation::kAdd: return !__builtin_add_overflow(a, b, &result);
    case Operation::kSub: return !__builtin_sub_overflow(a, b, &result);
    case Operation::kMul: return !__builtin_mul_overflow(a, b, &result);
    case Operation::kFloorDiv: return b && a != INT64_MIN && whole(a / b - (a % b && (a < 0) != (b < 0)));
    case Operation::kMod: return b && a != INT64_MIN && whole(a % b + (a % b && (a < 0) != (b < 0) ? b : 0));
    case Operation::kLeftShift: return 0 <= b && b < 64 && a << b >> b == a && whole(a << b);
    case Operation::kRightShift: return 0 <= b && whole(a >> std::min<int64_t>(b, 63));
    case Operation::kAnd: return whole(a & b);
    case Operation::kOr: return whole(a | b);
    case Operation::kXor: return whole(a ^ b);
    case Operation::kLess: return whole(a < b);
    case Operation::kLessOrEqual: return whole(a <= b);
    case Operation::kEqual: return whole(a == b);
    case Operation::kGcd: return a != INT64_MIN && b != INT64_MIN && whole(std::gcd(a, b));
    case Operation::kAbs: return a != INT64_MIN && whole(std::abs(a));
    case Operation::kBitLength: return a != INT64_MIN && whole(std::bit_width<uint64_t>(std::abs(a)));
    case Operation::kCast: return cast(a, b, result);
    case Operation::kToFloat: return real(static_cast<double>(a));
    case Operation::kFromBits: return whole(a);
    case Operation::kFloatAdd: return real(x + y);
    case Operation::kFloatSub: return real(x - y);
    case Operation::kFloatMul: return real(x * y);
    case Operation::kFloatDiv: return y != 0 && real(x / y);
    case Operation::kFloatLess: return whole(x < y);
    case Operation::kFloatLessOrEqual: return whole(x <= y);
    case Operation::kFloatEqual: return whole(x == y);
    case Operation::kFloatNeg: return real(-x);
    case Operation::kFloatAbs: return real(std::abs(x));
    case Operation::kFloatFloor: return std::abs(x) < 0x1p63 && whole(static_cast<int64_t>(std::floor(x)));
    case Operation::kFloatCast: return cast(x, b, result);
    case Operation::kFloatBits: return whole(a);
    case Operation::kFloatSingleBits: return whole(first_word(static_cast<float>(x)));
  }
  return false;
}

class Program {
 public:
  explicit Program(Words& words)
      : inputs_(words.one()), constants_(words.numbers()), instructions_(words.items<Instruction>()) {}

  // False if the inputs fail a guard.
  bool evaluate(const int64_t* inputs, Registers& registers) const {
    registers.resize_for_overwrite(inputs_ + constants_.size() + instructions_.size());
    int64_t* const values = registers.data();
    int64_t* next = std::copy(constants_.begin(), constants_.end(), std::copy_n(inputs, inputs_, values));
    for (const auto& step : instructions_) {
      if (!compute(step.operation, values[step.left], values[step.right], *next++)) return false;
    }
    return true;
  }

 private:
  struct Instruction {
    Operation operation;
    int32_t left, right;
    explicit Instruction(Words& words)
        : operation(static_cast<Operation>(words.one())), left(words.one()), right(words.one()) {}
  };

  size_t inputs_;
  std::vector<int64_t> constants_;
  std::vector<Instruction> instructions_;
};

// A number in a route: a constant, or a register of its program.
struct Value {
  int64_t is_register, word;
  explicit Value(Words& words) : is_register(words.one()), word(words.one()) {}
  int64_t operator()(const Registers& registers) const { return is_register ? registers[word] : word; }
};

class Values {
 public:
  explicit Values(Words& words) : values_(words.items<Value>()) {}

  Numbers operator()(const Registers& registers) const {
    Numbers numbers;
    numbers.resize_for_overwrite(values_.size());
    for (size_t i = 0; i < values_.size(); ++i) numbers[i] = values_[i](registers);
    return numbers;
  }

 private:
  std::vector<Value> values_;
};

}  // namespace gems
