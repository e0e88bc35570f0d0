// Turns one kernel's PTX into instructions.
#include <deque>
#include <map>
#include <sstream>

#include "program.h"
#include "text.h"

namespace executor {
namespace {

class Parser {
 public:
  Parser(Kernel& kernel, const std::string& shared_symbol) : kernel_(kernel) {
    for (const char* name : kSpecialRegisters) {
      scope().names[name] = {.reg = kernel_.num_registers++, .bits = 32};
    }
    scope().names[shared_symbol] = scope().names["dynamic shared memory"];
  }

  void read(const std::string& text) {
    const size_t body = text.find('{');
    read_signature(text.substr(0, body));
    read_body(text, body);
    resolve_branches();
  }

 private:
  struct Scope {
    std::map<std::string, Operand> names;
    std::map<std::string, int> labels;
  };

  struct Branch {
    size_t pc;
    std::string label;
    std::vector<int> open_scopes;
  };

  // A register gets its number where it is first named, since many that are declared never are.
  static constexpr uint32_t kUnnumbered = ~0u;

  Scope& scope() { return scopes_[open_scopes_.back()]; }

  void read_signature(const std::string& text) {
    const size_t open = text.find('('), close = text.find(')');
    size_t end = 0;
    for (const std::string& param : split(text.substr(open + 1, close - open - 1), ',')) {
      kernel_.params.push_back(place_variable(param, end));
      end = kernel_.params.back().offset + kernel_.params.back().bytes;
    }
    const std::string limit = ".maxntid";
    if (const size_t at = text.find(limit); at != text.npos) {
      kernel_.max_threads = std::atoi(&text[at + limit.size()]);
    }
  }

  void read_body(const std::string& text, size_t at) {
    do {
      at = text.find_first_not_of(kBlanks, at);
      const size_t word_end = text.find_first_of(" \t\n;", at);
      if (text[at] == '{') {
        open_scopes_.push_back(scopes_.size());
        scopes_.emplace_back();
        ++at;
      } else if (text[at] == '}') {
        open_scopes_.pop_back();
        ++at;
      } else if (text[word_end - 1] == ':') {
        scope().labels[text.substr(at, word_end - 1 - at)] = kernel_.code.size();
        at = word_end;
      } else {
        const size_t end = text.find(';', at);
        read_statement(text.substr(at, end - at));
        at = end + 1;
      }
    } while (open_scopes_.size() > 1);
  }

  void resolve_branches() {
    for (const Branch& branch : branches_) {
      int& target = kernel_.code[branch.pc].target = -1;
      for (int idx : branch.open_scopes) {
        if (scopes_[idx].labels.contains(branch.label)) target = scopes_[idx].labels[branch.label];
      }
      if (target < 0) throw Fault("no label " + branch.label);
    }
  }

  void read_statement(const std::string& text) {
    if (text.starts_with(".reg")) {
      declare_registers(text);
    } else if (text.starts_with(".local")) {
      const Kernel::Param variable = place_variable(text, kernel_.local_bytes);
      kernel_.local_bytes = variable.offset + variable.bytes;
    } else if (text[0] != '.') {
      read_instruction(text);
    }
  }

  // Gives a .param or .local variable the first place from `offset` on.
  Kernel::Param place_variable(const std::string& declaration, size_t offset) {
    std::istringstream words(declaration);
    std::string word;
    size_t alignment = 0;
    Type type;
    while (words >> word && word[0] == '.') {
      if (word == ".align") words >> alignment;
      read_type(word.substr(1), type);
    }
    const size_t bracket = word.find('[');
    const size_t count = bracket == word.npos ? 1 : std::atoi(&word[bracket + 1]);
    if (alignment == 0) alignment = type.bits / 8;
    offset = (offset + alignment - 1) / alignment * alignment;
    scope().names[word.substr(0, bracket)] = {.constant = offset};
    return {offset, count * type.bits / 8};
  }

  // As in `.reg .b32 a, %r<20>`.
  void declare_registers(const std::string& text) {
    const size_t dot = text.find('.', 1), end = text.find_first_of(kBlanks, dot);
    Type type = {64};
    read_type(text.substr(dot + 1, end - dot - 1), type);
    const Operand unnumbered = {.reg = kUnnumbered, .bits = type.bits};
    for (const std::string& name : split(text.substr(end), ',')) {
      const size_t angle = name.find('<');
      if (angle == name.npos) {
        scope().names[name] = unnumbered;
        continue;
      }
      for (int idx = std::atoi(&name[angle + 1]); idx-- > 0;) {
        scope().names[name.substr(0, angle) + std::to_string(idx)] = unnumbered;
      }
    }
  }

  void read_instruction(std::string text) {
    Instruction& instruction = kernel_.code.emplace_back();
    instruction.text =
        text.size() > 150 ? text.substr(0, 70) + " ... " + text.substr(text.size() - 60) : text;
    std::erase(instruction.text, '\n');
    if (text[0] == '@') instruction.guard = read_operand(take_word(text).substr(1));
    read_opcode(take_word(text), instruction);
    if (instruction.op == Op::kBranch) {
      branches_.push_back({kernel_.code.size() - 1, text, open_scopes_});
      return;
    }
    if (text.ends_with("%globaltimer")) {
      instruction.op = Op::kTimer;
      text = split(text, ',')[0];
    }
    if (text.empty() || instruction.op == Op::kUnknown) return;
    try {
      for (const std::string& part : split(text, ',')) {
        instruction.operands.push_back(read_operand(part));
      }
    } catch (const Fault&) {
      instruction.op = Op::kUnknown;
    }
  }

  Operand read_operand(const std::string& text) {
    const auto inside = [&] { return trim(text.substr(1, text.size() - 2)); };
    if (text[0] == '!') {
      Operand operand = read_operand(text.substr(1));
      operand.negated = true;
      return operand;
    }
    if (text[0] == '[') return read_address(inside());
    if (text[0] == '{') return read_items(split(inside(), ','));
    if (const auto pair = split(text, '|'); pair.size() == 2) return read_items(pair);
    if (const auto pair = split(text, '^'); pair.size() == 2) {
      return {.constant = read_operand(pair[0]).constant ^ read_operand(pair[1]).constant};
    }
    if (const auto pair = split(text, '&'); pair.size() == 2) {
      return {.constant = read_operand(pair[0]).constant & read_operand(pair[1]).constant};
    }
    if (text[0] == '(') return read_operand(inside());
    return std::isdigit(text[0]) || text[0] == '-' ? read_number(text) : look_up(text);
  }

  Operand read_items(const std::vector<std::string>& parts) {
    Operand operand;
    for (const std::string& part : parts) operand.items.push_back(read_operand(part));
    return operand;
  }

  // As in `base + 16` or `map, {x, y}`.
  Operand read_address(const std::string& text) {
    const auto parts = split(text, ','), terms = split(parts[0], '+');
    Operand operand = read_operand(terms[0]);
    if (terms.size() > 1) operand.constant += read_operand(terms[1]).constant;
    if (parts.size() > 1) operand.items = read_operand(parts[1]).items;
    return operand;
  }

  static Operand read_number(const std::string& text) {
    const bool is_float = text.starts_with("0f") || text.starts_with("0F");
    char* end;
    const uint64_t bits = std::strtoull(&text[is_float ? 2 : 0], &end, is_float ? 16 : 0);
    if (*end && *end != 'U') throw Fault("not a number: " + text);
    return {.constant = bits};
  }

  Operand look_up(const std::string& name) {
    for (auto idx = open_scopes_.rbegin(); idx != open_scopes_.rend(); ++idx) {
      const auto found = scopes_[*idx].names.find(name);
      if (found == scopes_[*idx].names.end()) continue;
      if (found->second.reg == kUnnumbered) found->second.reg = kernel_.num_registers++;
      return found->second;
    }
    throw Fault("no name " + name);
  }

  Kernel& kernel_;
  std::deque<Scope> scopes_ = std::deque<Scope>(1);
  std::vector<int> open_scopes_ = {0};
  std::vector<Branch> branches_;
};

}  // namespace

Kernel parse_kernel(const std::string& text, const std::string& shared_symbol) {
  Kernel kernel;
  Parser(kernel, shared_symbol).read(text);
  return kernel;
}

}  // namespace executor
