#include "ids.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <fstream>
#include <string_view>
#include <system_error>

#include <fmt/format.h>

#include <weft/error.hpp>

namespace llama {
namespace {

constexpr std::string_view white_space = " \t\r\n\v\f";
constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
constexpr std::string_view no_break_space = "\xc2\xa0";  // What text from a web page may have.

std::string_view trimmed(std::string_view text, std::string_view unwanted) {
    text.remove_prefix(std::min(text.find_first_not_of(unwanted), text.size()));
    return text.substr(0, text.find_last_not_of(unwanted) + 1);
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
    std::vector<std::string_view> words;
    while (!(text = trimmed(text, separators)).empty()) {
        words.push_back(text.substr(0, text.find_first_of(separators)));
        text.remove_prefix(words.back().size());
    }
    return words;
}

/// A tokenizer prints a list, or a batch of one list.
std::string_view without_brackets(std::string_view text) {
    text = trimmed(text, white_space);
    while ((text.starts_with('[') && text.ends_with(']')) || (text.starts_with('(') && text.ends_with(')'))) {
        text = trimmed(text.substr(1, text.size() - 2), white_space);
    }
    return text;
}

/// "22,144"
bool may_have_thousands(std::string_view word) {
    word = trimmed(word, ",;");
    return word.size() >= 5 && word.size() <= 7 && word.find_first_not_of("0123456789") == word.size() - 4 &&
           word.rfind(',') == word.size() - 4;
}

/// Also "5.0" and "5.0e+00", as pandas and NumPy write them, but not "5.000", which may be 5000. Otherwise
/// -1.
double whole_number(std::string_view word) {
    double value = -1;
    const char* end = std::from_chars(word.data(), word.data() + word.size(), value).ptr;
    const bool is_number = end == word.data() + word.size() && !word.ends_with(".000");
    return is_number && value == std::floor(value) ? value : -1;
}

/// What each pair of square brackets holds, if `text` is such lists and nothing else. Otherwise none.
std::vector<std::string_view> bracketed_lists(std::string_view text) {
    std::vector<std::string_view> lists;
    while (!(text = trimmed(text, ",; \t\r\n\v\f")).empty()) {
        const std::size_t end = text.find_first_of("[]", 1);
        if (text.front() != '[' || end == std::string_view::npos || text[end] != ']') {
            return {};
        }
        lists.push_back(text.substr(1, end - 1));
        text.remove_prefix(end + 1);
    }
    return lists;
}

/// `place` starts each message.
Ids parse_list(std::string_view list, const std::string& place, std::int64_t vocabulary_size) {
    const auto refusal = [&](const std::string& cause) { return weft::FileError(place + ": " + cause); };
    const std::vector<std::string_view> groups = split(list, white_space);
    Ids ids;
    for (const std::string_view group : groups) {
        if (groups.size() > 1 && may_have_thousands(group)) {
            throw refusal(
                fmt::format("'{}' may be one id or two: drop its comma, or put a space after it", group));
        }
        for (const std::string_view word : split(group, ",;")) {
            const double id = whole_number(word);
            if (id < 0 || id >= static_cast<double>(vocabulary_size)) {
                throw refusal(
                    fmt::format("word {} is '{:.40}', but the model's ids are 0 to {}, in plain digits",
                                ids.size() + 1, word, vocabulary_size - 1));
            }
            ids.push_back(static_cast<std::int64_t>(id));
        }
    }
    if (ids.empty()) {
        throw refusal("it holds no ids");
    }
    return ids;
}

}  // namespace

std::string read_text(const std::string& path) {
    std::ifstream file(path);
    std::string text;
    std::getline(file, text, '\0');
    if (!file.is_open() || file.bad()) {
        throw weft::FileError(path + ": cannot read it: " + std::generic_category().message(errno));
    }
    if (!file.eof()) {
        throw weft::FileError(path +
                              ": it holds zero bytes, so it is binary or UTF-16: save the ids as UTF-8 text");
    }
    return text;
}

std::vector<Ids> parse_ids(const std::string& text, const std::string& path, std::int64_t vocabulary_size) {
    std::string spaced = text;
    for (const std::string_view blank : {byte_order_mark, no_break_space}) {
        for (std::size_t at = spaced.find(blank); at != std::string::npos; at = spaced.find(blank, at)) {
            spaced.replace(at, blank.size(), blank.size(), ' ');
        }
    }
    const std::string_view inner = without_brackets(spaced);
    if (inner.find(']') > inner.rfind('[') || inner.rfind('[') == std::string_view::npos) {
        return {parse_list(inner, path, vocabulary_size)};
    }
    // The first list has lost its opening bracket with the outer ones, and the last its closing one.
    const std::string batch = '[' + std::string(inner) + ']';
    std::vector<Ids> lists;
    for (const std::string_view list : bracketed_lists(batch)) {
        lists.push_back(
            parse_list(list, fmt::format("{}, list {}", path, lists.size() + 1), vocabulary_size));
    }
    if (lists.empty()) {
        throw weft::FileError(path + ": it holds several lists, but not as in [[5, 17], [6]]");
    }
    return lists;
}

std::int64_t longest_of(const std::vector<Ids>& lists) {
    return std::ssize(*std::ranges::max_element(lists, {}, &Ids::size));
}

}  // namespace llama
