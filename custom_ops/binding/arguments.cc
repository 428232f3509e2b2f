#include "binding/arguments.h"

namespace pf {
namespace {

constexpr std::string_view kCaller = "caller";

std::string type_name(const Value& value) {
  if (const auto* foreign = std::get_if<Foreign>(&value)) return std::string(foreign->type);
  constexpr const char* kNames[] = {"None", "bool", "int", "int", "float", "str", "list", "tensor"};
  return kNames[value.index()];
}

std::string describe(const Value& value) {
  if (const auto* flag = std::get_if<Flag>(&value)) return flag->is_on ? "True" : "False";
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  if (const auto* huge = std::get_if<HugeInteger>(&value)) return to_shortest(huge->rounded);
  if (const auto* real = std::get_if<double>(&value)) return to_shortest(*real);
  if (const auto* text = std::get_if<std::string_view>(&value))
    return "'" + std::string(*text) + "'";
  return std::holds_alternative<None>(value) ? "None" : "a " + type_name(value);
}

}  // namespace

std::unordered_map<std::string_view, Aliases>& aliases_by_function() {
  static std::unordered_map<std::string_view, Aliases> aliases;
  return aliases;
}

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

bool Arguments::is_number(std::string_view name) const {
  const Argument* argument = find(name);
  return !argument || std::holds_alternative<double>(argument->value) ||
         std::holds_alternative<int64_t>(argument->value) ||
         std::holds_alternative<HugeInteger>(argument->value);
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
  if (const auto* flag = std::get_if<Flag>(&argument->value)) return flag->is_on;
  if (const auto* integer = std::get_if<int64_t>(&argument->value)) return *integer;
  if (const auto* real = std::get_if<double>(&argument->value)) return *real;  // NumPy's bool
  if (std::holds_alternative<None>(argument->value)) return false;
  refuse_kind(name, "True or False");
}

int64_t Arguments::integer(std::string_view name, int64_t fallback) const {
  const Argument* argument = find(name);
  if (!argument) return fallback;
  if (const auto* integer = std::get_if<int64_t>(&argument->value)) return *integer;
  if (std::holds_alternative<HugeInteger>(argument->value))
    refuse(name, " cannot be ", describe(argument->value), "; it must fit 64 bits");
  refuse_kind(name, "an integer");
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
  refuse_kind(name, "a number");
}

std::string_view Arguments::text(std::string_view name, std::string_view fallback) const {
  const Argument* argument = find(name);
  if (!argument) return fallback;
  if (const auto* text = std::get_if<std::string_view>(&argument->value)) return *text;
  refuse_kind(name, "a string");
}

const IntegerList& Arguments::list(std::string_view name) const {
  static const IntegerList absent;
  if (!has(name)) return absent;
  if (const auto* list = std::get_if<IntegerList>(&find(name)->value)) return *list;
  if (const auto* list = std::get_if<Foreign>(&find(name)->value); list && !list->odd_item.empty())
    refuse<TypeError>(name, " must hold integers, got an item of type ", list->odd_item.data());
  refuse_kind(name, "a list of integers");
}

Shape Arguments::dims(std::string_view name) const {
  const IntegerList& sizes = list(name);
  if (sizes.size() > Shape::kMaxRank) refuse_kind(name, "a list of up to 9 integers");
  return {sizes.data(), sizes.data() + sizes.size()};
}

void Arguments::refuse_kind(std::string_view name, const char* wanted) const {
  refuse<TypeError>(name, " cannot be ", describe(find(name)->value), "; it must be ", wanted);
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

std::string_view Arguments::caller() const {
  const Argument* argument = find(kCaller);
  const auto* name = argument ? std::get_if<std::string_view>(&argument->value) : nullptr;
  return name ? *name : function_;
}

Name Arguments::printable(Name name) const {
  const auto function = aliases_by_function().find(caller());
  if (function == aliases_by_function().end()) return name;
  const auto alias = function->second.find(name);
  return alias == function->second.end() ? name : alias->second;
}

}  // namespace pf
