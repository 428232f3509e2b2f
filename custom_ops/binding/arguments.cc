#include "binding/arguments.h"

#include <algorithm>

namespace pf {
namespace {

constexpr std::string_view kCaller = "caller";

std::string type_name(const Value& value) {
  if (const auto* foreign = std::get_if<Foreign>(&value)) return std::string(foreign->type);
  constexpr const char* kNames[] = {"None", "int", "int", "float", "str", "list", "tensor"};
  return kNames[value.index()];
}

std::string describe(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  if (const auto* huge = std::get_if<HugeInteger>(&value)) return to_shortest(huge->rounded);
  if (const auto* real = std::get_if<double>(&value)) return to_shortest(*real);
  if (const auto* text = std::get_if<std::string_view>(&value))
    return "'" + std::string(*text) + "'";
  return std::holds_alternative<None>(value) ? "None" : "a " + type_name(value);
}

void replace_word(std::string& text, const std::string& word, const std::string& replacement) {
  const auto in_word = [&](size_t at) {
    return at < text.size() && (isalnum(text[at]) || text[at] == '_');
  };
  for (size_t at = 0; (at = text.find(word, at)) != text.npos;) {
    const bool whole = !in_word(at - 1) && !in_word(at + word.size());
    if (whole) text.replace(at, word.size(), replacement);
    at += whole ? replacement.size() : word.size();
  }
}

}  // namespace

Argument* Arguments::find(std::string_view name) const {
  for (Argument& argument : arguments_) {
    if (argument.name.size() != name.size() || argument.name[0] != name[0]) continue;
    if (argument.name != name) continue;
    argument.was_read = true;
    return &argument;
  }
  return nullptr;
}

bool Arguments::has(std::string_view name) const {
  const Argument* argument = find(name);
  return argument && !std::holds_alternative<None>(argument->value);
}

bool Arguments::is_tensor(std::string_view name) const {
  const Argument* argument = find(name);
  return argument && std::holds_alternative<Array>(argument->value);
}

const Array& Arguments::operator[](std::string_view name) const {
  static const Array absent;
  const Argument* argument = find(name);
  if (!argument || std::holds_alternative<None>(argument->value)) return absent;
  if (const auto* array = std::get_if<Array>(&argument->value)) return *array;
  refuse<TypeError>(name, " must be a paddle.Tensor, got ", type_name(argument->value));
}

bool Arguments::flag(std::string_view name, bool fallback) const {
  const Argument* argument = find(name);
  if (!argument) return fallback;
  if (const auto* integer = std::get_if<int64_t>(&argument->value)) return *integer;
  if (const auto* real = std::get_if<double>(&argument->value)) return *real;  // NumPy's bool
  if (std::holds_alternative<None>(argument->value)) return false;
  refuse_kind(*argument, "True or False");
}

int64_t Arguments::integer(std::string_view name, int64_t fallback) const {
  const Argument* argument = find(name);
  if (!argument) return fallback;
  if (const auto* integer = std::get_if<int64_t>(&argument->value)) return *integer;
  if (std::holds_alternative<HugeInteger>(argument->value))
    refuse(name, " cannot be ", describe(argument->value), "; it must fit 64 bits");
  refuse_kind(*argument, "an integer");
}

int64_t Arguments::wrapped(std::string_view name, int64_t fallback) const {
  const Argument* argument = find(name);
  const auto* huge = argument ? std::get_if<HugeInteger>(&argument->value) : nullptr;
  return huge ? huge->wrapped : integer(name, fallback);
}

float Arguments::real(std::string_view name, float fallback) const {
  const Argument* argument = find(name);
  if (!argument) return fallback;
  if (const auto* real = std::get_if<double>(&argument->value)) return *real;
  if (const auto* integer = std::get_if<int64_t>(&argument->value)) return *integer;
  if (const auto* huge = std::get_if<HugeInteger>(&argument->value)) return huge->rounded;
  refuse_kind(*argument, "a number");
}

std::string_view Arguments::text(std::string_view name, std::string_view fallback) const {
  const Argument* argument = find(name);
  if (!argument) return fallback;
  if (const auto* text = std::get_if<std::string_view>(&argument->value)) return *text;
  refuse_kind(*argument, "a string");
}

Shape Arguments::dims(std::string_view name) const {
  if (!has(name)) return {};
  if (const auto* dims = std::get_if<Shape>(&find(name)->value)) return *dims;
  refuse_kind(*find(name), "a list of up to 9 integers");
}

void Arguments::refuse_kind(const Argument& argument, const char* wanted) const {
  refuse<TypeError>(argument.name, " cannot be ", describe(argument.value), "; it must be ",
                    wanted);
}

void Arguments::require_all_read() const {
  for (const Argument& argument : arguments_) {
    require<TypeError>(argument.was_read || argument.name == kCaller, "has no option '",
                       argument.name, "'");
  }
}

void Arguments::set(std::string_view name, const Value& value) {
  if (Argument* argument = find(name)) {
    argument->value = value;
  } else {
    add(name, value);
  }
}

void Arguments::rename(std::string_view name, std::string_view new_name) {
  if (Argument* argument = find(name)) argument->name = new_name;
}

std::string Arguments::in_callers_words(const std::string& message) const {
  std::istringstream caller(std::string(text(kCaller, function_)));
  std::string function, reworded = message;
  caller >> function;
  for (std::string ours, theirs; getline(caller >> std::ws, ours, '=') >> theirs;)
    replace_word(reworded, ours, theirs);
  return function + ": " + reworded;
}

}  // namespace pf
