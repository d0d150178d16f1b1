#pragma once

#include <ragtile/ragtile.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace ragtile {

// Thrown inside the library; the C interface turns it into a status and a message.
struct Failure : std::runtime_error {
  Failure(ragtile_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}

  ragtile_status status;
};

template <class... Parts>
[[noreturn, gnu::noinline, gnu::cold]] void fail(ragtile_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Failure(status, message.str());
}

// Pass values, not built strings: the message costs nothing unless the rule is broken.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(RAGTILE_INVALID_VALUE, parts...);
}

}  // namespace ragtile
