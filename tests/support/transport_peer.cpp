#include "support/transport_peer.hpp"

namespace kvferry::test {
namespace {

detail::Address loopback() { return detail::Address::parse("127.0.0.1", "listen"); }

}  // namespace

TransportPeer::TransportPeer(const AgentOptions& options)
    : transport(options, {.listen = loopback(), .advertised = loopback()}, arenas, doorbell,
                *this) {}

RawPeer::RawPeer()
    : acceptor_(context_, detail::Socket::listen(loopback()),
                {.on_join =
                     [this](const auto& connection, const auto& /*join*/, const auto& /*peer*/) {
                       connection_ = connection;
                       connection_->set_owner(*this, 0);
                       send(detail::frame::Admit{});
                       return "";
                     },
                 .on_refusal = [](const auto& /*peer*/, const auto& /*reason*/) {}}) {}

void RawPeer::connect_to(TransportPeer& other) {
  frames.clear();
  connection_ = detail::Connection::dial(context_, other.transport.address(), {});
  connection_->set_owner(*this, 0);
  poll_until([this] { return !frames.empty(); }, *this, other);
}

void RawPeer::accept_from(TransportPeer& other) {
  frames.clear();
  connection_.reset();
  other.connect(acceptor_.address());
  poll_until([this] { return connection_ != nullptr; }, *this, other);
}

void RawPeer::send(const detail::Frame& frame) {
  if (!connection_) return;
  connection_->send(frame);
  connection_->flush();
}

void RawPeer::hang_up(TransportPeer& other) {
  if (connection_) connection_->finish();
  poll_until([this] { return connection_ == nullptr; }, *this, other);
}

void RawPeer::on_frame(std::uint64_t /*id*/, detail::Frame& frame) {
  if (!std::holds_alternative<detail::frame::Message>(frame)) frames.push_back(std::move(frame));
}

}  // namespace kvferry::test
