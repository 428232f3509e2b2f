// An op's arguments, read by name, and the errors that refuse them.
#pragma once

#include <sstream>
#include <stdexcept>
#include <unordered_map>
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

// Each release whose ops refuse more, or answer otherwise, counts this up. A saved call keeps the
// rules of the version that saved it.
constexpr int kVersion = 3;

struct None {};

// A Python integer that does not fit 64 bits.
struct HugeInteger {
  double rounded;
  int64_t wrapped;
};

// Any other Python object. All that an op can do with one is to call it, if it is a method.
struct Foreign {
  std::string_view type;
  void* object = nullptr;
  void (*call)(void* object) = nullptr;
  std::string_view odd_item;  // of a list: the type of its first item that is no 64-bit integer
};

struct Flag {
  bool is_on;
};

using IntegerList = std::vector<int64_t>;
using Value = std::variant<None, Flag, int64_t, HugeInteger, double, std::string_view, IntegerList,
                           Array, Foreign>;

// An argument's name. In an error message, it gives way to the caller's own.
using Name = std::string_view;

// A function that runs another's op passes its name as the argument `caller`. This has, for any
// function, what it calls those of the op's arguments that it does not call as the op does.
using Aliases = std::unordered_map<Name, Name>;
std::unordered_map<std::string_view, Aliases>& aliases_by_function();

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
  const IntegerList& list(std::string_view name) const;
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
    refuse(name, " must be ", names, ", got '", std::string(chosen), "'");
  }

  template <class Error = ValueError, class... Parts>
  void require(bool condition, const Parts&... message) const {
    if (!condition) refuse<Error>(message...);
  }

  // For what earlier versions accepted.
  template <class... Parts>
  void require_since(int version, bool condition, const Parts&... message) const {
    require(condition || version_ < version, message...);
  }

  template <class Error = ValueError, class... Parts>
  [[noreturn]] __attribute__((noinline, cold)) void refuse(const Parts&... message) const {
    std::ostringstream out;
    ((out << caller() << ": ") << ... << printable(message));
    throw Error(out.str());
  }

  // For a value of none of the kinds that are `wanted`, such as "a number".
  [[noreturn]] void refuse_kind(std::string_view name, const char* wanted) const;

  // Whether the argument is a number, or was not passed.
  bool is_number(std::string_view name) const;

  int version() const { return version_; }

  // A name that the op never read would otherwise be an option that silently does nothing.
  void require_all_read() const;

  // For the binders, and for the adapters of released ops.
  void add(std::string_view name, Value value) { arguments_.push_back({name, std::move(value)}); }
  void set_version(int version) { version_ = version; }
  void set(std::string_view name, const Value& value);
  void rename(std::string_view name, std::string_view new_name);
  std::vector<Argument>& all() const { return arguments_; }

 protected:
  Argument* find(std::string_view name) const;

 private:
  template <class T>
  static const T& printable(const T& part) {
    return part;
  }
  static std::string printable(float part) { return to_shortest(part); }
  Name printable(Name name) const;
  std::string_view caller() const;

  std::string_view function_;
  int version_ = kVersion;
  mutable std::vector<Argument> arguments_;
};

// The options of a call as one attribute of a saved program, in the form that option_text.cc
// gives. Their tensors travel beside it, in the same order.
std::string write_options(const Arguments& args, const std::vector<const Argument*>& options);

// Adds the options to `args`, with views into `text`. A tensor past the last is absent.
void read_options(std::string_view text, const std::vector<Array>& tensors, Arguments& args);

}  // namespace pf
