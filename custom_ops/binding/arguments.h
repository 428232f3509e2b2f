// An op's arguments, read by name, and the errors that refuse them.
#pragma once

#include <sstream>
#include <stdexcept>
#include <variant>

#include "binding/array.h"

namespace pf {

struct ValueError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct TypeError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct MemoryError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct None {};

// A Python integer that does not fit 64 bits.
struct HugeInteger {
  double rounded;
  int64_t wrapped;
};

// A Python object that no op takes.
struct Foreign {
  std::string_view type;
};

// A bool is an integer, and a list of integers a Shape.
using Value =
    std::variant<None, int64_t, HugeInteger, double, std::string_view, Shape, Array, Foreign>;

struct Argument {
  std::string_view name;
  Value value;
  bool was_read = false;
};

template <class T>
struct Choice {
  std::string_view name;
  T value;
};

// The fewest digits that give the number back. A double never looks like an integer.
std::string to_shortest(float number);
std::string to_shortest(double number);

// Each reader throws TypeError for a value of another kind. An argument that was not passed takes
// the reader's fallback, so a program saved before an option existed still runs.
class Arguments {
 public:
  explicit Arguments(std::string_view function, size_t capacity = 0) : function_(function) {
    arguments_.reserve(capacity);
  }

  // Whether the argument was passed, and is not None.
  bool has(std::string_view name) const;
  bool is_tensor(std::string_view name) const;

  // None reads as absent.
  const Array& operator[](std::string_view name) const;

  bool flag(std::string_view name, bool fallback = false) const;
  int64_t integer(std::string_view name, int64_t fallback = 0) const;
  float real(std::string_view name, float fallback = 0) const;
  std::string_view text(std::string_view name, std::string_view fallback = {}) const;
  Shape dims(std::string_view name) const;

  // Any integer, modulo 2^64.
  int64_t wrapped(std::string_view name, int64_t fallback = 0) const;

  // The first choice is the fallback.
  template <class T>
  T choice(std::string_view name, std::initializer_list<Choice<T>> choices) const {
    const std::string_view chosen = text(name, choices.begin()->name);
    for (const Choice<T>& choice : choices) {
      if (choice.name == chosen) return choice.value;
    }
    std::string names;
    for (const Choice<T>& choice : choices) {
      if (!names.empty()) names += &choice + 1 == choices.end() ? " or " : ", ";
      names += "'" + std::string(choice.name) + "'";
    }
    refuse(name, " must be ", names, ", got '", chosen, "'");
  }

  template <class Error = ValueError, class... Parts>
  void require(bool condition, const Parts&... message) const {
    if (!condition) refuse<Error>(message...);
  }

  template <class Error = ValueError, class... Parts>
  [[noreturn]] __attribute__((noinline, cold)) void refuse(const Parts&... message) const {
    std::ostringstream out;
    (out << ... << printable(message));
    throw Error(in_callers_words(out.str()));
  }

  // A name that the op never read would otherwise be an option that silently does nothing.
  void require_all_read() const;

  // For the binders, and for the adapters of released ops.
  void add(std::string_view name, const Value& value) { arguments_.push_back({name, value}); }
  void set(std::string_view name, const Value& value);
  void rename(std::string_view name, std::string_view new_name);
  std::vector<Argument>& all() const { return arguments_; }

  // A function that runs the op of another passes "its_name op_argument=its_argument ..." as the
  // argument `caller`, so that errors speak of what the user wrote.
  std::string in_callers_words(const std::string& message) const;

 protected:
  Argument* find(std::string_view name) const;

 private:
  template <class T>
  static const T& printable(const T& part) {
    return part;
  }
  static std::string printable(float part) { return to_shortest(part); }

  [[noreturn]] void refuse_kind(const Argument& argument, const char* wanted) const;

  std::string_view function_;
  mutable std::vector<Argument> arguments_;
};

// The options of a call as one attribute of a saved program, such as "top_k=50;bias=tensor;".
// Their tensors travel beside it, in the same order.
std::string write_options(const Arguments& args, const std::vector<const Argument*>& options);

// Adds the options to `args`, with views into `text`. A tensor past the last is absent.
void read_options(std::string_view text, const std::vector<Array>& tensors, Arguments& args);

}  // namespace pf
