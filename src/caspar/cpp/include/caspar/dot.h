// A problem as a graph in Graphviz's language.
#pragma once
#include <iostream>
#include <sstream>

#include "detail/model.h"

namespace caspar {

inline void PrintComputationGraph(const Problem &problem, std::ostream &to = std::cout, Place place = Place::Here()) {
  const detail::Model model(problem, place);
  std::ostringstream out;
  out.imbue(std::locale::classic());
  const auto edge = [&](const detail::Model::Argument &from, const std::string &name, std::size_t k) {
    if (from.number) out << "  " << name << "_" << k << " [label=\"" << from.number->number << "\", shape=plaintext];\n  " << name << "_" << k;
    else out << "  n" << from.entry;
    out << " -> " << name << ";\n";
  };
  const auto root = [&](const detail::Model::Argument &from, const std::string &name, const char *label) {
    out << "  " << name << " [label=\"" << label << "\", shape=note];\n";
    edge(from, name, 0);
  };
  out << "digraph problem {\n  rankdir=BT;\n";
  for (const auto &[node, args] : model.entries) {
    const std::string name = "n" + std::to_string(model.PlaceOf(node));
    const bool unknown = node->kind == detail::Kind::kVariable;
    std::string label = node->stored && !node->stored->name.empty() ? node->stored->name : node->op;
    if (!node->literals.empty()) label += " " + node->literals;
    if (!node->shape.empty()) label += " " + detail::Text(node->shape);
    out << "  " << name << " [label=\"";
    for (char c : label) out << (c == '"' || c == '\\' || c == '\n' ? "\\" : "") << (c == '\n' ? 'n' : c);
    out << '"' << (node->stored ? ", shape=box" : "") << (unknown ? ", style=filled" : "") << "];\n";
    for (std::size_t k = 0; k < args.size(); ++k)
      if (!unknown || !args[k].number || detail::IsFinite(args[k].number->number)) edge(args[k], name, k);
  }
  root(model.objective, "objective", "minimise");
  for (std::size_t k = 0; k < model.constraints.size(); ++k) root({nullptr, model.constraints[k]}, "c" + std::to_string(k), "constraint");
  to << out.str() << "}\n";
}

}  // namespace caspar
