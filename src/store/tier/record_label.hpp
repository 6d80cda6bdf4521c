// What a tier is told of a part, which is all that a restart knows of it.
#pragma once

#include <string>

#include "store/index/page_index.hpp"
#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

std::string label_of(const Page& page, const Part& part);

/// Adds the part that a record holds to its page, and returns that page; null if the label is not
/// valid. The part is the page's last.
Page* index_record(PageIndex& index, const Tier::Record& record);

}  // namespace kvferry::detail::store
