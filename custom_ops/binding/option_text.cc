// Options as text. Saved programs hold it, so every later release must read what this one writes.
//
//   version=3;  a=None;  b=True;  c=tensor;  d='text';  e=[1, 2];  f=7;  g=0.5;  h=1e+30%-12;  end;
//
// h is an integer past 64 bits: its size, and its value modulo 2^64. Version 2 has neither the
// first entry nor the last, and writes a bool as an integer.
#include <locale.h>

#include <charconv>
#include <optional>

#include "binding/arguments.h"

namespace pf {
namespace {

constexpr std::string_view kStart = "version=", kEnd = "end;";

// A program may be saved and loaded under different locales.
std::optional<double> parse_real(const std::string& text) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  char* end;
  const double number = strtod_l(text.c_str(), &end, plain);
  return !text.empty() && end == &text.back() + 1 ? std::optional(number) : std::nullopt;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t number;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::ostringstream plain_stream() {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  return out;
}

template <class Real>
std::string shortest(Real number) {
  for (int digits = 6;; ++digits) {
    std::ostringstream out = plain_stream();
    out.precision(digits);
    out << number;
    if (digits == 17 || static_cast<Real>(*parse_real(out.str())) == number) return out.str();
  }
}

bool spells_integer(std::string_view text) {
  return text.find_first_not_of("-0123456789") == text.npos;
}

// Removes the text up to the first `separator`, and that too.
std::string_view take_until(std::string_view& text, std::string_view separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(min(taken.size() + separator.size(), text.size()));
  return taken;
}

std::optional<Value> parse_list(std::string_view items) {
  IntegerList list;
  while (!items.empty()) {
    const std::optional<int64_t> item = parse_integer(take_until(items, ", "));
    if (!item) return {};
    list.push_back(*item);
  }
  return list;
}

std::optional<Value> parse_value(std::string_view text) {
  const auto is_between = [=](char first, char last) {
    return text.size() >= 2 && text.front() == first && text.back() == last;
  };
  if (text == "None") return None{};
  if (text == "True" || text == "False") return Flag{text == "True"};
  if (is_between('\'', '\'')) return text.substr(1, text.size() - 2);
  if (is_between('[', ']')) return parse_list(text.substr(1, text.size() - 2));
  if (spells_integer(text)) return parse_integer(text);
  if (text.find('%') == text.npos) return parse_real(std::string(text));
  const std::optional<double> rounded = parse_real(std::string(take_until(text, "%")));
  const std::optional<int64_t> wrapped = parse_integer(text);
  if (!rounded || !wrapped) return {};
  return HugeInteger{*rounded, *wrapped};
}

// Leaves the entries between the first and the last. Gives 0 if those two are damaged.
int64_t take_version(std::string_view& text) {
  if (text.substr(0, kStart.size()) != kStart) return 2;
  const auto version = parse_integer(take_until(text, ";").substr(kStart.size()));
  if (text.size() < kEnd.size() || text.substr(text.size() - kEnd.size()) != kEnd) return 0;
  text.remove_suffix(kEnd.size());
  return version > 2 ? *version : 0;
}

}  // namespace

std::string to_shortest(float number) { return shortest(number); }

std::string to_shortest(double number) {
  const std::string digits = shortest(number);
  return spells_integer(digits) ? digits + ".0" : digits;
}

std::string write_options(const Arguments& args, const std::vector<const Argument*>& options) {
  std::ostringstream out = plain_stream();
  out << kStart << kVersion << ';';
  for (const Argument* option : options) {
    const Value& value = option->value;
    out << option->name << '=';
    if (const auto* flag = std::get_if<Flag>(&value)) {
      out << (flag->is_on ? "True" : "False");
    } else if (const auto* integer = std::get_if<int64_t>(&value)) {
      out << *integer;
    } else if (const auto* real = std::get_if<double>(&value)) {
      out << to_shortest(*real);
    } else if (const auto* huge = std::get_if<HugeInteger>(&value)) {
      out << to_shortest(huge->rounded) << '%' << huge->wrapped;
    } else if (const auto* text = std::get_if<std::string_view>(&value)) {
      args.require(text->find(';') == text->npos, option->name, " cannot be '", std::string(*text),
                   "'");
      out << '\'' << *text << '\'';
    } else if (const auto* list = std::get_if<IntegerList>(&value)) {
      out << '[';
      for (const int64_t& each : *list) out << (&each == list->data() ? "" : ", ") << each;
      out << ']';
    } else if (const auto* foreign = std::get_if<Foreign>(&value)) {
      args.refuse<TypeError>(option->name, " cannot be a ", foreign->type);
    } else {
      out << (std::holds_alternative<Array>(value) ? "tensor" : "None");
    }
    out << ';';
  }
  out << kEnd;
  return out.str();
}

void read_options(const std::string_view whole, const std::vector<Array>& tensors,
                  Arguments& args) {
  const auto require_sound = [&](bool is_sound) {
    args.require(is_sound, "the saved options are damaged: ", whole);
  };
  std::string_view text = whole;
  const int64_t version = take_version(text);
  require_sound(version && (text.empty() || text.back() == ';'));
  args.require(version <= kVersion, "a later release of paddle_fused saved this program");
  args.set_version(version);

  for (size_t num_tensors = 0; !text.empty();) {
    std::string_view entry = take_until(text, ";");
    const std::string_view name = take_until(entry, "=");
    require_sound(!name.empty());
    if (entry != "tensor") {
      const std::optional<Value> value = parse_value(entry);
      require_sound(value.has_value());
      args.add(name, *value);
    } else if (num_tensors < tensors.size()) {
      Array tensor = tensors[num_tensors++];
      tensor.name = name;
      args.add(name, tensor);
    }
  }
}

}  // namespace pf
