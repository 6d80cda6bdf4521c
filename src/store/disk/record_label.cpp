#include "store/disk/record_label.hpp"

#include "runtime/serialize.hpp"

namespace kvferry::detail::store {

std::string label_of(const Page& page, const PartForm& form) {
  std::string label;
  Writer writer(label);
  writer.put(page.model->name);
  writer.put(page.key);
  writer.put(page.position);
  writer.put(page.parent_hash);
  return label + encode_form(form);
}

std::optional<RecordLabel> parse_label(std::string_view label) {
  RecordLabel parsed;
  Reader reader(label);
  try {
    reader.get(parsed.model);
    reader.get(parsed.key);
    reader.get(parsed.position);
    reader.get(parsed.parent_hash);
  } catch (const Error&) {
    return std::nullopt;
  }
  if (parsed.model.empty()) return std::nullopt;
  parsed.form = reader.rest();
  return parsed;
}

}  // namespace kvferry::detail::store
