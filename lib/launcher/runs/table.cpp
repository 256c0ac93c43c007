#include "dtrain/launcher/runs/table.hpp"

#include <algorithm>
#include <ranges>

#include <fmt/format.h>

#include "dtrain/common/text.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"

namespace dtrain::runs {

std::string table(std::vector<Row> rows) {
  std::vector<size_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      row[column] = report::printable_line(row[column]);
      const bool counts = &row != &rows.front() || rows.size() == 1;
      if (counts) widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      if (widths[column] == 0) continue;
      line += fmt::format("{:<{}}  ", row[column], std::max(widths[column], rows.front()[column].size()));
    }
    text.append(line, 0, line.find_last_not_of(' ') + 1) += '\n';
  }
  return text;
}

std::string cut_to(std::string_view text, size_t columns) {
  std::string whole = fmt::format("{:.{}}", text, columns);
  return whole.size() == text.size() || columns < 4 ? whole : fmt::format("{:.{}}...", text, columns - 3);
}

std::string percent_text(double share) { return fmt::format("{:.0f}%", 100 * share); }

std::string numbers_text(const std::map<std::string, std::optional<double>>& numbers) {
  std::string text;
  for (const auto& [name, value] : numbers) {
    const std::string one = value ? fmt::format("{} {:.4g}", name, *value) : name + " not finite";
    const char* comma = text.empty() ? "" : ", ";
    text = name == "loss" ? fmt::format("{}{}{}", one, comma, text) : fmt::format("{}{}{}", text, comma, one);
  }
  return text;
}

}  // namespace dtrain::runs
