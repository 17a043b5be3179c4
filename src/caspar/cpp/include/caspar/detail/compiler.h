// Finding the installed compiler, and having it turn a model into an artefact. caspar/cpp/request.py answers.
#pragma once
#include "artefact.h"
#include "saved.h"

namespace caspar::detail {

// All that an artefact is made from. `variant` is JSON, which is empty or else one that an artefact has named.
struct Request {
  const Model &model;
  const Values &values;
  const std::string &settings, &variant;
  Place place;
};

// $CASPAR_COMPILER; else the `caspar` that was installed with this header; else that on the PATH. It may be empty.
inline fs::path FindCompiler() {
  if (const std::string chosen = Environment("CASPAR_COMPILER"); !chosen.empty()) return chosen;
  std::vector<fs::path> candidates;
  if (const fs::path header = fs::path(__FILE__).lexically_normal(); header.is_absolute()) {
    const fs::path home = (header / "../../../..").lexically_normal(), packages = (home / "../..").lexically_normal().parent_path();
    // A conda environment has it in <prefix>/include, and pip in <prefix>/lib/python3.x/site-packages/caspar/cpp/include.
    const bool by_pip = packages.filename() == "site-packages" || packages.filename() == "dist-packages";
    const char *up = !by_pip ? "." : kPathSeparator == ';' ? "../../../.." : "../../../../..";
    candidates.push_back((home / up / kCompilerInPrefix).lexically_normal());
  }
  std::istringstream path(Environment("PATH"));
  for (std::string folder; std::getline(path, folder, kPathSeparator);)
    if (fs::path(folder).is_absolute()) candidates.push_back(folder / fs::path(kCompilerInPrefix).filename());
  std::error_code ignored;
  for (const fs::path &candidate : candidates)
    if (fs::is_regular_file(candidate, ignored)) return candidate;
  return {};
}

inline ArtefactPtr Compile(const fs::path &compiler, const Request &request) {
  const ScratchFolder folder(fs::temp_directory_path());
  WriteSaved(folder.path() / "model.caspar", request.model, request.values, request.settings, request.place);
  WriteFile(folder.path() / "variant.json", {request.variant.empty() ? "{}" : request.variant});
  RunProgram(compiler, "artefact", folder.path());
  if (std::string bytes = ReadFile(folder.path() / "artefact"); !bytes.empty()) return std::make_shared<Artefact>(std::move(bytes));
  std::istringstream error(ReadFile(folder.path() / "error"));
  std::string file, line, message;
  if (!std::getline(std::getline(std::getline(error, file, '\0'), line, '\0'), message, '\0'))
    throw Failure("The compiler " + compiler.string() + " has failed. Its messages are on standard error");
  throw Error(message, file, std::atoi(line.c_str()));
}

}  // namespace caspar::detail
