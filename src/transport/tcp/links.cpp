#include "transport/tcp/links.hpp"

#include <utility>

namespace kvferry::detail {
namespace {

constexpr Duration kLinger = std::chrono::seconds(1);

}  // namespace

void Links::connect(LinkId link, const Address& address, const frame::Join& join) {
  std::shared_ptr<Connection>& connection = links_[link].connection;
  try {
    connection = Connection::dial(context_, address, join);
    connection->set_owner(*this, link);
  } catch (const Error& error) {
    context_.loop->post([this, link, error] { on_failure(link, error); });
  }
}

LinkId Links::adopt(std::shared_ptr<Connection> connection) {
  const LinkId link = ++last_inbound_;
  connection->set_owner(*this, link);
  links_[link].connection = std::move(connection);
  return link;
}

void Links::close(LinkId link, bool linger) {
  if (!is_open(link)) return;
  Link& closing = links_.at(link);
  if (!linger || !closing.connection) {
    links_.erase(link);
    return;
  }
  closing.connection->finish();
  closing.linger = context_.loop->at(Clock::now() + kLinger, [this, link] { links_.erase(link); });
}

void Links::send(LinkId link, const Frame& frame) {
  const auto found = links_.find(link);
  if (found == links_.end() || found->second.linger || !found->second.connection) return;
  found->second.connection->send(frame);
  if (unflushed_.empty() || unflushed_.back() != link) unflushed_.push_back(link);
}

void Links::flush() {
  for (const LinkId link : unflushed_) {
    if (const auto found = links_.find(link); found != links_.end())
      found->second.connection->flush();
  }
  unflushed_.clear();
}

bool Links::is_open(LinkId link) const {
  const auto found = links_.find(link);
  return found != links_.end() && !found->second.linger;
}

void Links::on_frame(std::uint64_t link, Frame& frame) {
  if (is_open(link)) callbacks_.on_frame(link, frame);
}

void Links::on_failure(std::uint64_t link, const Error& error) {
  const bool was_open = is_open(link);
  links_.erase(link);
  if (was_open) callbacks_.on_loss(link, error);
}

}  // namespace kvferry::detail
