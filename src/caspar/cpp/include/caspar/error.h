// Errors, and the places in the user's code that they point at.
#pragma once
#include <stdexcept>
#include <string>
#include <utility>

namespace caspar {

struct Place {
  const char *file;
  int line;

  // As a default argument, it is the place of the call.
  static constexpr Place Here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

class Error : public std::runtime_error {
 public:
  Error(const std::string &message, const std::string &file, int line)
      : std::runtime_error(message + " (" + file + ":" + std::to_string(line) + ")"), file_(file), line_(line) {}
  Error(const std::string &message, Place place) : Error(message, place.file, place.line) {}

  const std::string &file() const { return file_; }
  int line() const { return line_; }

 private:
  std::string file_;
  int line_;
};

namespace detail {

// Thrown where the user's place is not known. The call that the user made turns it into an Error.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An operator has no default arguments, so the conversion of an operand notes the place.
template <class T>
struct Placed {
  Placed(const T &given, Place at = Place::Here()) : value(given), place(at) {}
  const T &value;
  Place place;
};

}  // namespace detail
}  // namespace caspar
