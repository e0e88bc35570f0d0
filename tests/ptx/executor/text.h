// Cuts PTX text into pieces.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace executor {

inline constexpr char kBlanks[] = " \t\n";

inline std::string trim(const std::string& text) {
  const size_t first = text.find_first_not_of(kBlanks);
  return first == text.npos ? "" : text.substr(first, text.find_last_not_of(kBlanks) - first + 1);
}

// At the separators that are outside brackets.
inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  int depth = 0;
  for (char c : text) {
    depth += (c == '{' || c == '[' || c == '(') - (c == '}' || c == ']' || c == ')');
    if (c == separator && depth == 0) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  for (std::string& part : parts) part = trim(part);
  return parts;
}

// Removes the first word from `text`, and returns it.
inline std::string take_word(std::string& text) {
  const std::string word = text.substr(0, text.find_first_of(kBlanks));
  text = trim(text.substr(word.size()));
  return word;
}

}  // namespace executor
