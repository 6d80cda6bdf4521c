#include "transport/ipc/fd_server.hpp"

#include <pthread.h>

#include <utility>

#include "runtime/gpu.hpp"
#include "runtime/serialize.hpp"
#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

constexpr std::string_view kPrefix = "kvferry-";
// A borrower outwaits several others that have stopped in mid-request.
constexpr Duration kFdServerTimeout = std::chrono::seconds(1);
constexpr Duration kBorrowerPatience = std::chrono::seconds(5);

struct Request {
  std::uint64_t cache = 0;
  std::uint64_t segment = 0;
};

auto fields(Like<Request> auto& x) { return std::tie(x.cache, x.segment); }

}  // namespace

FdServer::FdServer(Supply supply)
    : supply_(std::move(supply)),
      name_{concat(kPrefix, std::hex, random_token())},
      listener_(name_),
      thread_([this] { serve(); }) {}

FdServer::~FdServer() {
  stopping_ = true;
  listener_.shut_down();
}

void FdServer::serve() {
  pthread_setname_np(pthread_self(), "kvferry-lender");
  const gpu::RelaxedCaptureScope for_good;
  while (!stopping_) {
    try {
      answer(UnixSocket(listener_.accept()));
    } catch (const std::exception&) {
      // The borrower sees its connection end. The cause may last, as a lack of descriptors does.
      if (!stopping_) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
}

void FdServer::answer(UnixSocket socket) const {
  const auto request = from_bytes<Request>(socket.receive(Clock::now() + kFdServerTimeout));
  UniqueFd file;
  std::string refusal;
  try {
    file = supply_(request.cache, request.segment);
  } catch (const Error& error) {
    refusal = error.what();
  }
  socket.send(refusal, Clock::now() + kFdServerTimeout, file.get());
}

UniqueFd borrow(const std::string& fd_server, std::uint64_t cache, std::uint64_t segment) {
  require(fd_server.starts_with(kPrefix), "its export names no socket of kvferry's");
  const Time deadline = Clock::now() + kBorrowerPatience;
  UniqueFd file;
  std::string refusal;
  try {
    UnixSocket socket = UnixSocket::connect(AbstractName{fd_server}, deadline);
    socket.send(to_bytes(Request{.cache = cache, .segment = segment}), deadline);
    refusal = socket.receive(deadline, &file);
  } catch (const Error& error) {
    fail(ErrorCode::system,
         "virtual-memory allocations are shared only within one user and network namespace, and "
         "the source's could not be had: ",
         error.what());
  }
  if (!refusal.empty()) fail(ErrorCode::system, refusal);
  if (!file.valid()) fail(ErrorCode::system, "this process can open no more files");
  return file;
}

}  // namespace kvferry::detail
