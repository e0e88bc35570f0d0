// Usage: cases FILE.ptx... WORD...
//
// Runs the cases whose names hold all the words. The environment may set SEED, for other data and
// timing; SMS; and PART and PARTS, with which several processes share the cases.
#include <iostream>

#include "cases.h"

namespace megamoe::cases {
namespace {

std::vector<std::string> words;
int num_selected = 0;

int setting(const char* name, int absent) {
  const char* value = std::getenv(name);
  return value ? std::stoi(value) : absent;
}

bool is_to_run(const std::string& name) {
  for (const std::string& word : words) {
    if (name.find(word) == name.npos) return false;
  }
  return num_selected++ % setting("PARTS", 1) == setting("PART", 0);
}

}  // namespace

void run_case(const std::string& name, Errors limits,
              const std::function<void(Comparison&)>& body) {
  if (!is_to_run(name)) return;
  const uint64_t seed = std::hash<std::string>()(name) + setting("SEED", 0);
  seed_inputs(seed);
  executor::settings = {.num_sms = setting("SMS", 4), .seed = seed};
  try {
    Comparison comparison;
    body(comparison);
    const Errors errors = comparison.errors();
    std::cout << (errors.max <= limits.max && errors.rms <= limits.rms ? "right " : "wrong ")
              << name << ": max " << errors.max << " rms " << errors.rms << std::endl;
  } catch (const std::exception& fault) {
    std::cout << "wrong " << name << ": " << fault.what() << std::endl;
  }
  executor::abandon_launches();
  executor::free_all();
}

}  // namespace megamoe::cases

int main(int count, char** arguments) {
  using namespace megamoe::cases;
  for (const std::string& argument : std::vector<std::string>(arguments + 1, arguments + count)) {
    argument.ends_with(".ptx") ? executor::add_ptx_file(argument) : words.push_back(argument);
  }
  std::cout.precision(2);
  driver_cases();
  cutlass_cases();
  matmul_cases();
  moe_cases();
  ragged_cases();
  executor::print_coverage(std::cout);
}
