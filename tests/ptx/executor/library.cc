// Finds kernels by name in PTX files, and parses each when it is first launched.
#include <cstring>
#include <fstream>
#include <map>

#include "program.h"

namespace executor {
namespace {

struct Source {
  std::string text, shared_symbol;
};
std::map<std::string, Source> sources;
std::map<std::string, Kernel> launched;

std::string between(const std::string& line, const std::string& before, char after) {
  const size_t first = line.find(before) + before.size();
  return line.substr(first, line.find(after, first) - first);
}

}  // namespace

void add_ptx_file(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  std::string shared_symbol;
  Source* source = nullptr;
  for (std::string line; std::getline(file, line);) {
    line = line.substr(0, line.find("//"));
    if (line.starts_with(".extern .shared")) shared_symbol = between(line, ".b8 ", '[');
    if (line.find(".entry ") != line.npos) {
      source = &sources[between(line, ".entry ", '(')];
      *source = {"", shared_symbol};
    }
    if (source) source->text += line + "\n";
  }
}

const Kernel& load_kernel(const std::string& name) {
  if (!launched.contains(name)) {
    if (!sources.contains(name)) throw Fault("no file has the PTX of " + name);
    launched[name] = parse_kernel(sources[name].text, sources[name].shared_symbol);
    share_registers(launched[name]);
  }
  return launched[name];
}

std::vector<uint8_t> pack_params(const Kernel& kernel, void** arguments) {
  std::vector<uint8_t> bytes(kernel.params.back().offset + kernel.params.back().bytes);
  for (const Kernel::Param& param : kernel.params) {
    std::memcpy(&bytes[param.offset], *arguments++, param.bytes);
  }
  return bytes;
}

void print_coverage(std::ostream& out) {
  for (const auto& [name, kernel] : launched) {
    out << "launched " << name;
    for (size_t pc = 0; pc < kernel.code.size(); ++pc) {
      if (kernel.code[pc].op == Op::kWgmma && !kernel.code[pc].has_run) out << " " << pc;
    }
    out << "\n";
  }
}

}  // namespace executor
