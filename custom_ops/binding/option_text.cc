// Options as text. Saved programs hold it, so every later release must read what this one writes.
//
//   name=None;  name=tensor;  name='text';  name=[1, 2];  name=7;  name=0.5;  name=1e+30%-12;
//
// The last is an integer past 64 bits: its size, and its value modulo 2^64.
#include <locale.h>

#include "binding/arguments.h"

namespace pf {
namespace {

// A program may be saved and loaded under different locales.
double parse_real(const std::string& text) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  return strtod_l(text.c_str(), nullptr, plain);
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
    if (digits == 17 || static_cast<Real>(parse_real(out.str())) == number) return out.str();
  }
}

bool spells_integer(std::string_view text) {
  return text.find_first_not_of("-0123456789") == text.npos;
}

Value parse_value(std::string_view text) {
  if (text == "None") return None{};
  if (text.at(0) == '\'') return text.substr(1, text.size() - 2);
  if (text[0] == '[') {
    std::istringstream list(std::string(text.substr(1)));
    std::vector<int64_t> dims;
    for (int64_t size; list >> size; list.ignore()) dims.push_back(size);
    return Shape(dims.data(), dims.data() + dims.size());
  }
  const std::string number(text);
  if (spells_integer(number)) return int64_t{std::stoll(number)};
  const size_t modulo = number.find('%');
  if (modulo == number.npos) return parse_real(number);
  return HugeInteger{parse_real(number), std::stoll(number.substr(modulo + 1))};
}

}  // namespace

std::string to_shortest(float number) { return shortest(number); }

std::string to_shortest(double number) {
  const std::string digits = shortest(number);
  return spells_integer(digits) ? digits + ".0" : digits;
}

std::string write_options(const Arguments& args, const std::vector<const Argument*>& options) {
  std::ostringstream out = plain_stream();
  for (const Argument* option : options) {
    const Value& value = option->value;
    out << option->name << '=';
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      out << *integer;
    } else if (const auto* real = std::get_if<double>(&value)) {
      out << to_shortest(*real);
    } else if (const auto* huge = std::get_if<HugeInteger>(&value)) {
      out << to_shortest(huge->rounded) << '%' << huge->wrapped;
    } else if (const auto* text = std::get_if<std::string_view>(&value)) {
      args.require(text->find(';') == text->npos, option->name, " cannot be '", *text, "'");
      out << '\'' << *text << '\'';
    } else if (const auto* dims = std::get_if<Shape>(&value)) {
      out << *dims;
    } else if (const auto* foreign = std::get_if<Foreign>(&value)) {
      args.refuse<TypeError>(option->name, " cannot be a ", foreign->type);
    } else {
      out << (std::holds_alternative<Array>(value) ? "tensor" : "None");
    }
    out << ';';
  }
  return out.str();
}

void read_options(std::string_view text, const std::vector<Array>& tensors, Arguments& args) {
  size_t num_tensors = 0;
  for (size_t end; (end = text.find(';')) != text.npos; text.remove_prefix(end + 1)) {
    const size_t equals = text.find('=');
    args.require(0 < equals && equals < end, "cannot read the options ", text);
    const std::string_view name = text.substr(0, equals);
    const std::string_view value = text.substr(equals + 1, end - equals - 1);
    if (value != "tensor") {
      args.add(name, parse_value(value));
    } else if (num_tensors < tensors.size()) {
      Array tensor = tensors[num_tensors++];
      tensor.name = name;
      args.add(name, tensor);
    }
  }
}

}  // namespace pf
