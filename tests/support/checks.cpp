#include "support/checks.hpp"

namespace kvferry::test {

testing::AssertionResult is_error(const std::optional<Error>& error, ErrorCode code,
                                  const Words& words) {
  if (!error) return testing::AssertionFailure() << "there was no error";
  const std::string_view message = error->what();
  if (error->code() != code) {
    return testing::AssertionFailure() << "the code is " << static_cast<int>(error->code())
                                       << ", not " << static_cast<int>(code) << ": " << message;
  }
  for (const std::string_view word : words) {
    if (message.find(word) == std::string_view::npos) {
      return testing::AssertionFailure() << '"' << word << "\" is not in: " << message;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult no_error(const std::optional<Error>& error) {
  return error ? testing::AssertionFailure() << error->what() : testing::AssertionSuccess();
}

std::optional<Error> error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

}  // namespace kvferry::test
